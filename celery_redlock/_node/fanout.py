"""Asking every node at once, from the caller's own thread.

The process has one link to each node. That bounds its connections, and keeps its commands in
order: a release cannot overtake its acquire, and the next acquire sees the release. Of the
threads that wait for replies, one reads for all.
"""

import atexit
import math
import os
import re
import select
import sys
import threading
import time
import weakref
from collections.abc import Callable, Collection
from typing import Any

from .._base.clock import now
from .._base.errors import LockUnavailable
from .._base.threads import outlive, spawn
from .node import Node
from .request import Request, Settled
from .settings import Settings

_SLICE = 0.05  # the longest that the reader sleeps without looking around
_ABANDONED = 1.0  # a reader silent for this long was interrupted before it could hand over
_CROWDED = re.compile("concurrent poll|simultaneous read")


class Fanout:
    """This process's links to the nodes. Safe across threads, greenlets and fork."""

    def __init__(
        self,
        settings: Settings,
        subscription: bytes = b"",
        on_push: Callable[[int, Any], None] = lambda _index, _push: None,
    ) -> None:
        self.settings, self._timeout = settings, settings.timeout
        #: A packed SUBSCRIBE that opens every link, and who hears its messages under the mutex.
        self.subscription, self.on_push = subscription, on_push
        #: How many links have been opened. A rise means that a node may have restarted.
        self.greetings = 0
        self.nodes: list[Node] = []
        self._reset()
        _everyone.add(self)

    def _reset(self) -> None:
        for node in self.nodes:
            if node.link:
                node.link.close()
        self.mutex = threading.Lock()
        self.nodes = [Node(self, *each) for each in enumerate(self.settings.nodes)]
        self.used_at = -math.inf
        self._waiting: dict[Request, float] = {}
        self._reader: object = None
        self._read_at = self._check_due = 0.0
        #: Set by a node whose link has come or gone, or that has requests left to write.
        self.changed = True
        self._tending = False

    def ask(
        self,
        command: bytes,
        settled: Settled | None = None,
        owed_since: float = math.inf,
        timeout: float = math.inf,
    ) -> Request:
        """Send `command`, and wait until it is `settled`, all have answered or time is up."""
        request = Request(command, len(self.nodes), now(), settled, owed_since)
        if owed_since < math.inf and self._defer(command, owed_since):
            return request
        return self._wait(request, timeout if timeout < self._timeout else self._timeout, send=True)

    def start(
        self, command: bytes, settled: Settled | None = None, owed_since: float = math.inf
    ) -> Request:
        """Send `command` after all that this process has sent before, without blocking."""
        request = Request(command, len(self.nodes), now(), settled, owed_since)
        with self.mutex:
            self._send(request)
        return request

    def wait(self, request: Request) -> Request:
        """Wait for the replies to a request that has been started."""
        return self._wait(request, self._timeout, send=False)

    def _wait(self, request: Request, timeout: float, *, send: bool) -> Request:
        try:
            with self.mutex:
                moment = request.since if send else now()
                if send:
                    self._send(request)
                self._waiting[request] = moment + timeout
                if self._reader is None:
                    self._reader, self._read_at = request, moment
            while not request.done:
                if self._reader is request:
                    self._read(_SLICE)
                else:
                    self._follow(request)
        finally:
            with self.mutex:
                request.done = True
                self._waiting.pop(request, None)
                if self._reader is request:
                    self._reader = None
                if self._waiting:
                    self._hand_over()
        return request

    def tell(self, command: bytes, owed_since: float = math.inf) -> None:
        """Send `command` and return at once. If it is owed, it is repeated until it is answered."""
        if owed_since < math.inf and self.mutex.locked() and self._defer(command, owed_since):
            return
        self._tell(command, owed_since)

    def _defer(self, command: bytes, owed_since: float) -> bool:
        """Leave a release to another thread if this one is in the middle of a request already.

        A signal handler or a finalizer can do that, and would then wait for itself.
        """
        frame: Any = sys._getframe(2)
        while frame and frame.f_globals is not globals():
            frame = frame.f_back
        if frame:
            spawn(self._tell, command, owed_since)
        return bool(frame)

    def _tell(self, command: bytes, owed_since: float) -> None:
        request = Request(command, 0, now(), None, owed_since)
        request.done = True
        with self.mutex:
            self._send(request)

    def listen(self, timeout: float) -> None:
        """Read what arrives within `timeout`, unless another thread is reading already."""
        me = object()
        try:
            with self.mutex:
                reading = self._take_over(me)
            if reading:
                self._read(timeout)
            elif timeout:
                time.sleep(0.001)
        finally:
            with self.mutex:
                if self._reader is me:
                    self._reader = None
                self._hand_over()

    def touch(self) -> None:
        """Stay connected for a while, so that a restart is noticed."""
        with self.mutex:
            self.used_at = now()
            if not self._tending:
                self._start_tending()

    def drain(self) -> None:
        """Wait, up to the timeout, until the nodes that are up have answered everything."""
        end = now() + self.settings.timeout
        while now() < end and any(
            node.link.unanswered or node.backlog if node.link else node.backlog and not node.error
            for node in self.nodes
        ):
            self.listen(0.001)

    def _send(self, request: Request) -> None:
        self.used_at = moment = request.since
        if not self._tending:
            self._start_tending()
        for node in self.nodes:
            node.send(request, moment)

    def _start_tending(self) -> None:
        spawn(self._tend)
        self._tending = True

    def _take_over(self, who: object) -> bool:
        if self._reader is None or now() - self._read_at > _ABANDONED:
            self._reader, self._read_at = who, now()
        return self._reader is who

    def _hand_over(self) -> None:
        if self._reader is None:
            for request in self._waiting:
                if not request.done:
                    request.rouse()
                    break

    def _follow(self, request: Request) -> None:
        """Sleep until the request is done or the reader leaves."""
        gate = threading.Lock()
        gate.acquire()
        with self.mutex:
            if request.done or self._take_over(request):
                return
            request.gate = gate
        gate.acquire(timeout=_ABANDONED)

    def _read(self, timeout: float) -> None:
        # Timeouts are judged by the time before the poll. If this process stalls afterwards,
        # replies that came meanwhile are read before anyone is called late.
        moment = self._read_at = now()
        if self.changed:
            self._survey()
        links, poll = self._links, self._poll
        try:
            ready = poll((min(timeout, 0.001) if self.changed else timeout) * 1000)
        except (OSError, RuntimeError) as error:
            # A reader that stalled and was replaced may still be polling, and eventlet also
            # raises for a link that is closed meanwhile.
            if isinstance(error, RuntimeError) and not _CROWDED.search(str(error)):
                raise
            self.changed = True
            time.sleep(0.001)
            ready = [(fileno, 0) for fileno in links]
        with self.mutex:
            for fileno, _ in ready:
                node, link = links[fileno]
                node.receive(link)
            if self.changed or moment >= self._check_due:
                self._check(moment, {fileno for fileno, _ in ready})

    def _survey(self) -> None:
        """Find the links to poll. `changed` stays set while another thread may add to them."""
        with self.mutex:
            self._links = {n.link.fileno: (n, n.link) for n in self.nodes if n.link}
            self._poll = _poller(self._links)
            self.changed = any(
                (node.backlog and not node.error) or (node.link and node.link.unsent)
                for node in self.nodes
            )

    def _check(self, moment: float, heard: set[int]) -> None:
        self._check_due = moment + _SLICE / 10
        for fileno, (node, _) in self._links.items():
            if fileno not in heard:
                node.check(moment)
        for request, deadline in self._waiting.items():
            if deadline > moment:
                break
            if not heard or moment - deadline > _SLICE:
                self._expire(request)

    def _expire(self, request: Request) -> None:
        for index, address in enumerate(self.settings.nodes):
            request.answer(index, LockUnavailable(f"{address}: no answer in time"))

    def _tend(self) -> None:
        """Read what nobody waits for, for as long as a lease taken here could be live."""
        while True:
            outlive(lambda: self.listen(0))
            with self.mutex:
                moment = now()
                if moment - self.used_at > self.settings.ttl:
                    self._tending = False
                    return
                for node in self.nodes:
                    node.tend(moment)
            time.sleep(self.settings.tick)


def _poller(filenos: Collection[int]) -> Callable[[float], list[tuple[int, int]]]:
    """Make a function that waits so many milliseconds for any of these to be readable."""
    if not hasattr(select, "poll"):  # eventlet removes it
        return lambda ms: [(n, 0) for n in select.select(list(filenos), [], [], ms / 1000)[0]]
    poll = select.poll()
    for fileno in filenos:
        poll.register(fileno, select.POLLIN)
    return poll.poll


_everyone: "weakref.WeakSet[Fanout]" = weakref.WeakSet()


def _after_fork() -> None:
    for fanout in list(_everyone):
        fanout._reset()


@atexit.register
def _before_exit() -> None:
    for fanout in list(_everyone):
        fanout.drain()


os.register_at_fork(after_in_child=_after_fork)
