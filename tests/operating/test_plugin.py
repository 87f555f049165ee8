"""The pytest plugin, as found through its entry point."""

import os
import re
import subprocess
import sys

import pytest
import redis

from celery_redlock import (
    LockLost,
    LockTimeout,
    LockUnavailable,
    Redlock,
    current_lease,
)
from celery_redlock.testing import RedisServer, isolated

from ..support.processes import ROOT
from ..support.waiting import until
from .tasks import declare


def locked(app, **options):
    return declare(app, lock_max_wait=0, **options)


def test_the_how_to_passes_in_a_project_of_its_own(tmp_path):
    page = (ROOT / "docs/how-to/test-your-tasks.md").read_text()
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page, re.DOTALL):
        with (tmp_path / name).open("a") as file:
            file.write(code + "\n\n")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "celery_redlock"]
    env = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}  # the others are slow to load
    done = subprocess.run(
        command, cwd=tmp_path, env=env, capture_output=True, text=True, check=False
    )
    assert f"{page.count('def test_')} passed" in done.stdout, done.stdout
    assert done.returncode == 0


def test_servers_are_real_and_may_be_broken(app, redlock_servers, redlock_isolate):
    nodes = redlock_servers(3, "maxmemory 50mb")
    redlock_isolate(app, [node.url for node in nodes])
    task = locked(app)
    assert nodes[0].client.info()["maxmemory"] == 50 * 2**20
    nodes[0].kill()
    assert task(1) == 1
    nodes[1].kill()
    with pytest.raises(LockUnavailable):
        task(1)


def test_starting_a_running_server_does_not_put_it_out_of_reach(redlock_servers):
    (server,) = redlock_servers(1)
    process = server._process
    try:
        server.start()
        server.kill()
        assert process.poll() is not None
    finally:
        process.kill()


def test_an_app_that_is_in_use_is_moved_and_put_back(app, redlock_nodes, redlock_hold):
    task = locked(app)
    redlock_hold(task, 1)
    with isolated(app, redlock_nodes):
        assert task(1) == 1
        redlock_hold(task, 2)
        with redis.Redis.from_url(redlock_nodes[0]) as client:
            until(lambda: client.keys("test-*:lock:task:*"))
    assert task(2) == 2
    with pytest.raises(LockTimeout):
        task(1)


@pytest.mark.parametrize(
    "options",
    [{}, {"lock_limit": 3}, {"lock_keys": ["a:{key}", "b:{key}"]}, {"lock_cooldown": 600}],
)
def test_a_held_lock_keeps_that_call_out_and_no_other(app, redlock_hold, options):
    task = locked(app, **options)
    with redlock_hold(task, key=1):
        with pytest.raises(LockTimeout, match="held-by-test"):
            task(1)
        assert task(2) == 2
    assert task(1) == 1


def test_a_body_that_continues_sees_its_loss_at_once(app, redlock_lose):
    def body():
        before = current_lease().held
        redlock_lose(task)
        return before, current_lease().held

    task = locked(app, body=body, lock_lost="continue", lock_key="k")
    assert task() == (True, False)
    with Redlock.for_app(app).lock("k", wait=5) as lease:
        assert lease.held


def test_the_helpers_reach_a_task_in_a_worker(site, redlock_hold, redlock_lose):
    site.declare({"redlock_ttl": 12}, job={"lock_key": "k"}).start("solo")
    with redlock_hold(site.job):
        call = site.job.delay(gate="never")
        site.witness.wait("waiting")
        assert not site.witness.events("start")
    site.witness.wait("start")
    redlock_lose(site.job)
    with pytest.raises(LockLost):
        call.get(30)


def test_a_server_has_opened_all_its_listeners_once_it_has_started(tmp_path):
    # As Redis does, but slowly: its TCP port first, then the others, and then it serves.
    slow = tmp_path / "slow"
    slow.write_text(
        "import socket, sys, time\n"
        "first = socket.create_server(('127.0.0.1', int(sys.argv[1])))\n"
        "time.sleep(0.3)\n"
        "open('ready', 'w')\n"
        "while True: first.accept()[0].close()\n"
    )
    server = RedisServer()
    server._command = [sys.executable, slow, str(server.port)]
    with server:
        assert (server.folder / "ready").exists()
