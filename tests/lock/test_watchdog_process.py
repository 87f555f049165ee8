"""The watchdog process, on holders that are not a worker's."""

import os
import signal
import time

from celery_redlock import Redlock
from celery_redlock._lease.watchdog import supervisor

from ..support.looking import FORK, holders
from ..support.waiting import until


def test_a_hung_node_of_a_dead_holder_delays_no_other_holders_kill(servers, prefix, tmp_path):
    nodes, folder = servers(2), tmp_path / "ledgers"
    folder.mkdir()

    def hold(node, **settings):
        supervisor.folder = folder
        with Redlock(node.url, prefix=prefix, restart_guard=False, **settings).lock("k") as lease:
            lease._arm(armed=True, killable=True)
            time.sleep(60)

    dead = FORK.Process(target=lambda: hold(nodes[0], ttl=90, node_timeout=30))
    late = FORK.Process(target=lambda: hold(nodes[1], ttl=3))
    dead.start()
    late.start()
    try:
        until(lambda: holders(nodes, prefix, "k") == 2)
        watchdog = supervisor._start(folder)
        until(supervisor.ready_note(folder).exists)
        for node in nodes:
            node.freeze()
        dead.kill()
        late.join(15)
        assert late.exitcode == -signal.SIGKILL
    finally:
        dead.kill()
        late.kill()
        for node in nodes:
            node.thaw()
    os.waitpid(watchdog, 0)
