"""One process's way to the nodes, for threads, greenlets and asyncio alike.

1. Each node has one link, and requests go out on it in the order given. So a release cannot
   overtake its acquire, and need not be awaited.
2. Callers put requests in the outbox and sleep. The I/O thread writes them, reads the replies and
   wakes the callers. Signal handlers, time limits and cancellations never land in that thread.
3. While no request is awaited, a caller writes its own, and a thread that may block also reads for
   a moment. It stops as soon as anyone else asks. So a caller never handles what another waits for.
4. The mutex guards the links. Nothing blocks or yields under it, so an event loop may take it.
5. A link that breaks, hangs or is interrupted in mid-step is replaced, and what it left unanswered
   is sent again. So every script is idempotent.
6. While a node is down, requests fail for it at once. Those that are owed are kept for its return.
7. Every awaited request ends within the node timeout, whatever has become of its caller.
"""

import _thread
import atexit
import math
import threading
import time
import weakref
from collections import deque
from typing import Any

from .._base.background import Background
from .._base.clock import now
from .._base.errors import LockUnavailable
from .._base.operations import Operation, Wait
from .._base.threads import green_library
from . import memory
from .connector import Connector
from .nodes import TICK, Nodes
from .poller import WakePipe, readable
from .request import Request
from .settings import Settings

#: For how long a caller reads for itself. With a slower node a change of thread is no burden.
_READ_ALONE = 0.002


class Transport(Background):
    """Runs operations. In a forked child it does nothing but fail."""

    def __init__(self, settings: Settings, name: str = "io", subscribe: bytes = b"") -> None:
        super().__init__(name, linger=settings.ttl)
        if settings.in_memory:
            memory.load()
        self.settings, self.nodes = settings, Nodes(settings)
        # Never a greenlet's lock: no interrupt can keep a `with` from releasing a native one.
        self._mutex: Any = _thread.RLock()
        self._outbox: deque[Request] = deque()
        self._pipe = WakePipe()
        self.connectors = [
            Connector(settings, self.nodes, node, self._mutex, self._pipe.wake, subscribe)
            for node in self.nodes.all
        ]
        self._green = green_library() is not None
        self._thread_id = 0
        #: The request whose caller reads for itself.
        self._read_by_caller: Request | None = None
        self._closing = False
        everyone.add(self)

    @property
    def links_opened(self) -> int:
        """How many links there have been. A rise means that a node may have restarted."""
        return sum(node.links_opened for node in self.nodes.all)

    def run[T](self, operation: Operation[T]) -> T:
        """Run an operation in this thread or greenlet."""
        try:
            while True:
                self.wait(next(operation))
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        finally:
            operation.close()

    async def run_async[T](self, operation: Operation[T]) -> T:
        """Run an operation in this asyncio task."""
        try:
            while True:
                if isinstance(step := next(operation), Request):
                    self.post(step)
                    if not step.awaited:
                        continue
                await step.suspend()
        except StopIteration as stop:
            return stop.value  # type: ignore[no-any-return]
        finally:
            operation.close()

    def post(self, request: Request) -> None:
        """Send a request, and leave the rest to the I/O thread. This is safe anywhere."""
        if self._has_cut_in() or not self._serve_alone(request, read=False):
            self._hand_over(request)

    def wait(self, step: Wait) -> None:
        """Sleep through one step of an operation. If it is a request, send it first."""
        if not isinstance(step, Request):
            step.block()
            return
        if self._has_cut_in():
            if step.awaited and step.owed_since == math.inf:
                raise LockUnavailable(
                    "A signal handler or finalizer cannot ask the lock nodes just now: "
                    "it has interrupted its own thread's use of them"
                )
            step.replies = []
            self._hand_over(step)
            return
        if not self._serve_alone(step, read=not self._green):
            self._hand_over(step)
        while not step.done:
            if self.inherited:
                raise LockUnavailable("The process forked during a request to the lock nodes")
            step.block(1.0)

    def wake(self) -> None:
        """Have the I/O thread look around."""
        self._pipe.wake()

    def drain(self) -> None:
        """Wait, up to the timeout, until the nodes that are up have answered everything."""
        end = now() + self.settings.timeout
        while self._is_busy() and self._run.serving and now() < end:
            self.wake()
            time.sleep(0.001)

    def close(self) -> None:
        """Drain, close the links and end the threads. A later request opens them again."""
        self.drain()
        try:
            self._closing = True
            self.start()
            self.stop(3 * self.settings.timeout)
        finally:
            self._closing = False

    def disown(self) -> None:
        """Close a child's copies of the links."""
        for node in self.nodes.all:
            node.disconnect()
        self._close_retired()

    def _hand_over(self, request: Request) -> None:
        self._outbox.append(request)
        self.start()
        self._pipe.wake()

    def _has_cut_in(self) -> bool:
        """Say whether a signal handler or finalizer has interrupted this thread's use of links."""
        return self._mutex._is_owned() or self._thread_id == threading.get_ident()

    def _serve_alone(self, request: Request, *, read: bool) -> bool:
        """Follow rule 3. Say whether the request has been sent."""
        nodes = self.nodes
        if nodes.pending or self._outbox:
            return False
        with self._mutex:
            if nodes.pending or self._outbox:
                return False
            smooth = nodes.send((request,))
        self.start()  # only now, or the thread might find nothing to do and end
        if read and smooth and not request.done:
            self._read_by_caller = request
            self._read_alone(request)
        if not (smooth and request.done):
            self._read_by_caller = None
            self.wake()
        return True

    def _read_alone(self, request: Request) -> None:
        links, heard = self.nodes.by_fileno(), True
        while heard and not request.done:
            heard = False
            for fileno in readable(links, _READ_ALONE):
                with self._mutex:
                    if not (request.done or self._outbox or len(self.nodes.pending) > 1):
                        heard = links[fileno].receive()

    # The rest runs in the I/O thread.

    def _step(self) -> None:
        self._thread_id = threading.get_ident()
        self._exchange(self.settings.poll_interval, listen=False)

    def _exchange(self, longest: float, *, listen: bool) -> None:
        """Write, look after the links, sleep for up to `longest`, and read."""
        nodes, outbox = self.nodes, self._outbox
        with self._mutex:
            if outbox:
                nodes.send([outbox.popleft() for _ in range(len(outbox))])
            nodes.check()
            moment = now()
            for connector in () if self._closing and not nodes.pending else self.connectors:
                connector.step(moment, self.connectors)
            if not all([node.link.flush() for node in nodes.all if node.link]):  # noqa: C419
                longest = 0.001
            # Replies that nobody waits for are not worth waking up for.
            if nodes.pending and not self._is_caller_reading():
                listen, longest = True, min(longest, TICK)
            links = nodes.by_fileno()
        self._close_retired()
        ready = readable([self._pipe.fileno, *(links if listen else ())], longest)
        if self.inherited:  # a greenlet has slept through a fork: these are the parent's replies
            return
        if self._pipe.fileno in ready:
            self._pipe.clear()
        with self._mutex:
            if not self._is_caller_reading():
                for fileno, node in links.items():
                    if fileno in ready or not listen:
                        node.receive()

    def _is_caller_reading(self) -> bool:
        request, pending = self._read_by_caller, self.nodes.pending
        return len(pending) == 1 and request in pending and now() < request.sent_at + _READ_ALONE

    def _is_busy(self) -> bool:
        with self._mutex:
            return bool(self._outbox) or any(each.is_busy for each in self.connectors)

    def _is_needed(self) -> bool:
        if self._outbox or self.nodes.pending:
            return True
        return not self._closing and any(node.is_owed_anything for node in self.nodes.all)

    def _on_idle(self) -> None:
        self._thread_id = 0
        while any(connector.working for connector in self.connectors) and not self._used:
            self._sleep(0.001)
        for connector in self.connectors if not self._used else ():
            connector.dialer.locator.close()
        with self._mutex:
            for node in self.nodes.all:
                if self._closing and not self._used:
                    node.disconnect()
                node.error = None  # old news: the next caller waits for a fresh attempt
        self._close_retired()

    def _close_retired(self) -> None:
        for node in self.nodes.all:
            while node.retired:
                node.retired.pop().close()


everyone: weakref.WeakSet[Transport] = weakref.WeakSet()


@atexit.register
def _before_exit() -> None:
    for transport in list(everyone):
        if not transport.inherited:
            transport.drain()
