"""Who writes a request, and who reads its reply."""

import asyncio
import os

import pytest

from celery_redlock import Redlock
from celery_redlock._node import transport
from celery_redlock._node.request import Request
from celery_redlock._node.script import pack
from celery_redlock._node.settings import Settings

from ..support.looking import granted, holders
from ..support.waiting import until
from .test_interrupts import in_a_child

PING = pack(("PING",))


@pytest.fixture
def to_nodes(nodes, prefix):
    """A transport that has connected."""
    settings = Settings.parse([node.url for node in nodes], prefix=prefix, restart_guard=False)
    opened = transport.Transport(settings)
    opened.wait(Request(PING))
    yield opened
    opened.close()


def test_a_caller_that_has_read_its_reply_holds_up_nobody(to_nodes, monkeypatch):
    monkeypatch.setattr(transport, "_READ_ALONE", 60)
    to_nodes.wait(Request(PING))
    to_nodes.post(request := Request(PING))
    request.block(1.5)  # short of the node timeout, at which replies are read in any case
    assert request.done


def test_a_request_ahead_is_answered_first_within_the_same_wait(to_nodes, nodes, prefix):
    for send in (to_nodes.wait, to_nodes.post):
        key = f"{prefix}:{send.__name__}"
        first = Request(pack(("INCR", key)))
        send(second := Request(pack(("INCR", key)), ahead=first))
        second.block(10)
        assert (first.replies, second.replies) == ([1] * len(nodes), [2] * len(nodes))


def test_a_lone_coroutine_has_sent_its_release_when_its_block_ends(steady, prefix):
    locks = Redlock(steady[0].url, prefix=prefix, restart_guard=False)

    async def hold_and_exit():
        assert granted(locks)
        async with locks.lock("k"):
            await asyncio.sleep(0.02)
            transport.WakePipe.wake = lambda _: None
        os._exit(0)  # as a child of multiprocessing does

    in_a_child(lambda: asyncio.run(hold_and_exit()))
    until(lambda: not holders(steady[:1], prefix, "k"), 5)
