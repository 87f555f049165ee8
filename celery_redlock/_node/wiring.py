"""One link to each node for all threads, and the mutex under which they are written and read.

One link bounds the process's connections, and keeps its commands in order: a release cannot
overtake its acquire, and the next acquire sees the release.
"""

import math
import re
import threading
import time
from collections import deque
from collections.abc import Callable
from typing import Any

from .._base import forks
from .._base.clock import now
from .node import Node
from .poller import Events, Poller
from .request import Request
from .settings import Settings

_CROWD_LASTS = 0.1
_POLLED_TWICE = re.compile("concurrent poll|simultaneous read")


class Wiring:
    """Carries requests to every node and replies back. It leaves waiting to its caller."""

    def __init__(
        self, settings: Settings, subscription: bytes, on_push: Callable[[int, Any], None]
    ) -> None:
        self.settings = settings
        #: A packed SUBSCRIBE that opens every link, and who hears its messages under the mutex.
        self.subscription, self.on_push = subscription, on_push
        #: How many links have been opened. A rise means that a node may have restarted.
        self.greetings = 0
        self.used_at = self._crowded_at = -math.inf
        #: Set by a node whose link has come or gone, or that has requests left to write.
        self.changed = True
        self.mutex = threading.Lock()
        #: Requests left for another thread to write.
        self.outbox: deque[Request] = deque()
        self._emptying = False
        self._taken: Request | None = None
        self.nodes = [Node(self, *each) for each in enumerate(settings.nodes)]

    def send(self, request: Request | None) -> None:
        """Write all that was left in the outbox, and then the request, if any."""
        with self.mutex:
            if self.outbox:
                self._write_outbox()
            if request is not None:
                self.used_at = request.sent_at
                for node in self.nodes:
                    node.send(request)

    def leave(self, request: Request) -> None:
        """Put a request in the outbox. Its time to be answered begins when it is written."""
        self.used_at, request.sent_at = request.sent_at, math.inf
        self.outbox.append(request)

    def empty_outbox(self) -> None:
        """Write all that was left, in one call for each node, unless another thread is at it."""
        while self.outbox and not self._emptying:
            try:
                self._emptying = True
                self.send(None)
            finally:
                self._emptying = False

    def read(self, timeout: float, eager: bool) -> Events:
        """Hand over the replies that arrive within `timeout`, and return the links' events."""
        if self.changed:
            with self.mutex:
                self._survey()
            timeout = min(timeout, 0.001) if self.changed else timeout
        links, poller = self._links, self._poller
        try:
            events = poller.wait(timeout, eager)
        except (OSError, RuntimeError) as error:
            # A reader that stalled and was replaced may still be polling, and eventlet also
            # raises for a link that is closed meanwhile.
            if not (getattr(error, "errno", None) or _POLLED_TWICE.search(str(error))):
                raise
            self.changed = True
            time.sleep(0.001)
            events = [(fileno, 0) for fileno in links]
        forks.notice()  # a greenlet may have slept through a fork: these are the parent's replies
        with self.mutex:
            for fileno, _ in events:
                node, link = links[fileno]
                node.receive(link)
        return events

    def check(self, moment: float, events: Events) -> None:
        """Look for hung links after a `read` that began at `moment`. Needs the mutex."""
        if self.outbox:  # an interrupt may have stopped the thread that was to write it
            self._write_outbox()
        # With more nodes the calls take long enough for other threads to make use of the GIL.
        if len(self.nodes) == 1 and (link := self.nodes[0].link):
            link.expect_crowd(moment - self._crowded_at < _CROWD_LASTS)
        heard = {fileno for fileno, _ in events}
        for fileno, (node, _) in self._links.items():
            if fileno not in heard:
                node.check(moment)

    def is_busy(self) -> bool:
        """Say whether a node that is up has anything left to answer."""
        return bool(self.outbox) or any(
            node.link.unanswered or node.backlog if node.link else node.backlog and not node.error
            for node in self.nodes
        )

    def close(self) -> None:
        """Close the links; in a forked child, only its copies of them."""
        self.outbox.clear()
        for node in self.nodes:
            if node.link:
                node.link.close()
                node.link = None

    def _write_outbox(self) -> None:
        try:
            self._give_out()
        except BaseException:
            self.changed = True  # the next read writes the rest
            raise

    def _give_out(self) -> None:
        outbox, nodes = self.outbox, self.nodes
        self._crowded_at = moment = now()
        while outbox:
            # These are other threads' requests. Each stays here until every node has it, so
            # that an interrupt in this thread loses none.
            request = outbox[0]
            again, request.sent_at, self._taken = request is self._taken, moment, request
            for node in nodes:
                if not (again and node.has(request)):
                    node.send(request, True)
            outbox.popleft()
        for node in nodes:
            node.flush()

    def _survey(self) -> None:
        """Find the links to poll. `changed` stays set while another thread may add to them."""
        links = {}
        for node in self.nodes:
            if link := node.link:
                links[link.fileno] = node, link
        self._links, self._poller = links, Poller(links)
        self.changed = any(
            (node.backlog and not node.error) or (node.link and node.link.unsent)
            for node in self.nodes
        )
