"""What a real Flower shows."""

import json
from urllib.request import ProxyHandler, build_opener

import pytest

from celery_redlock.testing.servers import reserved_port

from ..support.processes import Process
from ..support.waiting import until

KEY = {"lock_key": "k"}


class Flower:
    def __init__(self, port):
        self._url = f"http://127.0.0.1:{port}"

    def page(self, path):
        try:
            with build_opener(ProxyHandler({})).open(self._url + path, timeout=30) as reply:
                return reply.read().decode()
        except OSError:
            return ""

    def tasks(self):
        return json.loads(self.page("/api/tasks") or "{}")

    def shows(self, call, state):
        until(lambda: self.tasks().get(call.id, {}).get("state") == state)
        return self.tasks()[call.id]


@pytest.fixture
def flower(site, stack, monkeypatch):
    site.declare(
        job=KEY,
        dropper={**KEY, "lock_conflict": "drop"},
        hasty={**KEY, "lock_max_wait": 0.1},
        loser={"lock_max_hold": 0.2},
    )
    monkeypatch.setenv("FLOWER_UNAUTHENTICATED_API", "true")
    port, process = stack.enter_context(reserved_port()), Process(site.folder, "flower")
    process.start("flower", "--address=127.0.0.1", f"--port={port}")
    stack.callback(process.teardown)
    site.start(concurrency=2, args=["--task-events"])
    flower = Flower(port)
    until(lambda: flower.page("/healthcheck"), 60)
    # Events that are sent before Flower subscribes are gone.
    until(lambda: site.plain.delay(1).get(30) and flower.tasks(), 60)
    return flower


def test_flower_tells_the_truth(site, flower):
    holder = site.job.delay(gate="go")
    flower.shows(holder, "STARTED")
    waiter, dropped, hasty = site.job.delay(1), site.dropper.delay(), site.hasty.delay()
    site.witness.wait("waiting", id=waiter.id)

    shown = flower.shows(dropped, "REVOKED")
    assert (shown["started"], shown["exception"], dropped.state) == (None, None, "FAILURE")
    assert "LockTimeout" in flower.shows(hasty, "FAILURE")["exception"]
    assert "LockLost" in flower.shows(site.loser.delay(gate="never"), "FAILURE")["exception"]
    # Flower has those later events, so it has any that the waiter's attempt sent.
    shown = flower.tasks()[waiter.id]
    assert (shown["state"], shown["started"], shown["retries"]) == ("RECEIVED", None, 0)
    assert waiter.state == "PENDING"

    site.witness.open("go")
    shown = flower.shows(waiter, "SUCCESS")
    assert (shown["result"], shown["retries"]) == ("1", 0)
    assert shown["started"] is not None
    flower.shows(holder, "SUCCESS")
