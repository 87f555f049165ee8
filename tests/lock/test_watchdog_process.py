"""The watchdog process, on holders that are not a worker's."""

import os
import signal
import threading
import time

from celery_redlock import Redlock
from celery_redlock._lease.watchdog import supervisor
from celery_redlock._lease.watchdog.shared_ledger import SharedEntry

from ..support.looking import FORK, granted, holders
from ..support.waiting import throughout, until


def test_a_hung_node_of_a_dead_holder_delays_no_other_holders_kill(servers, prefix, tmp_path):
    nodes, folder = servers(2), tmp_path / "ledgers"
    folder.mkdir()

    def hold(node, **settings):
        supervisor.folder = folder
        with Redlock(node.url, prefix=prefix, restart_guard=False, **settings).lock("k") as lease:
            lease._open.arm(armed=True, killable=True)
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


def test_two_releases_of_one_lease_harm_no_later_lease(steady, connect, monkeypatch, tmp_path):
    monkeypatch.setattr(supervisor, "folder", tmp_path)  # the ledger of a worker's process
    locks = connect(steady[:1], ttl=2)
    lease, write = locks.try_lock("first"), SharedEntry._write

    def write_and_lose_the_cpu(entry, field, number):
        write(entry, field, number)
        if entry is lease._entry and threading.current_thread() is threading.main_thread():
            other = threading.Thread(target=lease.release)
            other.start()
            other.join(1)

    with monkeypatch.context() as patch:
        patch.setattr(SharedEntry, "_write", write_and_lose_the_cpu)
        lease.release()
    lease = None
    leases = [locks.try_lock(key) for key in "ab"]
    throughout(3, lambda: all(each.held for each in leases))
    assert not granted(locks, "a")
    for each in leases:
        each.release()
