"""One node as this process sees it: up, being dialled, or down."""

import math
import re
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from hiredis import ReplyError

from .._base.clock import now
from .._base.errors import ConfigurationError, LockUnavailable, RedlockError
from .._base.threads import log, outlive, spawn
from .address import Address
from .dial import Dialer
from .link import Link
from .request import Request
from .script import pack
from .settings import Settings

# Errors that a new connection cures: it finds the primary, loads the scripts and greets.
_CURABLE = re.compile("NOSCRIPT|FLUSHED|READONLY|MOVED|LOADING|MASTERDOWN|CLUSTERDOWN|NOAUTH")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.25
_MOST_OWED, _MOST_REPEATED = 20_000, 200
_TORN = "a read or write was interrupted"

#: Each is called, in the node's own thread, whenever a node is found to be down.
failure_listeners: list[Callable[[Address], object]] = []


class Host(Protocol):
    """What a node needs from the wiring that owns it."""

    settings: Settings
    mutex: Any
    nodes: list["Node"]
    used_at: float
    greetings: int
    changed: bool
    subscription: bytes
    on_push: Callable[[int, Any], None]


class Node:
    """Keeps a node's requests in order across connections. Callers hold the host's mutex."""

    def __init__(self, host: Host, index: int, address: Address) -> None:
        self._host = host
        self._index = index
        self._ttl, self._timeout = host.settings.ttl, host.settings.timeout
        self._proof_lasts, self._subscribed = host.settings.renew_interval, bool(host.subscription)
        self.dialer = Dialer(address, host.settings)
        self.link: Link | None = None
        #: Why the node is down. While this is set, nobody waits for it.
        self.error: RedlockError | None = None
        #: Requests that wait for a link or a proof, and those owed to a node that is down.
        self.backlog: deque[Request] = deque(maxlen=_MOST_OWED)
        #: Owed requests that the server refused, as it does writes when it is out of memory.
        self.refused: deque[Request] = deque(maxlen=_MOST_OWED)
        #: When the server was last known to be the primary, and until when that serves new
        #: requests. Both are infinite if it has no replica.
        self._proved_at = self._proof_ends = math.inf
        self._checked_at = self._up_until = self._heard_at = -math.inf
        self._repeat_due = self._marker_due = -math.inf
        self._busy = False
        self._hung: Link | None = None
        #: Whether the link began by repeating requests that its predecessor failed.
        self._redialled = False
        self._complained = False

    def send(self, request: Request, more: bool = False) -> None:
        """Write the request now, or as soon as that is possible, or answer it with an error.

        With `more`, it goes out with the next `flush`.
        """
        link = self.link
        if link and not self.backlog and request.sent_at < self._proof_ends:
            self._write(link, request, more)
            return
        if self.error is None:
            self.backlog.append(request)
            self._host.changed = True
        else:
            self._refuse(request, self.error)
        self._start()

    def flush(self) -> None:
        """Write what is left of earlier requests."""
        if self.link and self.link.unsent:
            self._write(self.link, None, False)

    def has(self, request: Request) -> bool:
        """Say whether the request has been given to this node and not answered."""
        return request in self.backlog or bool(self.link and request in self.link.unanswered)

    def receive(self, link: Link) -> None:
        """Hand the replies that have arrived to their requests."""
        if link is not self.link:
            return
        try:
            if link.torn:
                raise InterruptedError(_TORN)
            link.torn, unanswered = True, link.unanswered
            for reply in self._without_pushes(link) if self._subscribed else link.read():
                request = unanswered[0]
                if type(reply) is ReplyError:
                    request.answer(self._index, self._refusal(request, reply))
                elif not request.done:
                    request.answer(self._index, reply)
                unanswered.popleft()
            link.torn = False
        except OSError as error:
            self._break(link, error)
        else:
            self._heard_at = self._host.used_at

    def check(self, moment: float) -> None:
        """Notice a hung link. Whatever had arrived by `moment` must have been offered a read."""
        self.flush()
        link = self.link
        if link is None or not link.unanswered:
            return
        if link.torn:
            self._drop(link, InterruptedError(_TORN))
        elif moment - max(link.unanswered[0].sent_at, link.resumed_at) > self._timeout:
            self._drop(link, TimeoutError("no answer in time"))

    def tend(self, moment: float) -> None:
        """Keep the node connected and its proof fresh, and repeat what it has refused."""
        interval = self._ttl / 12 if self._proved_at < math.inf else self._ttl
        if self.link is None or moment - self._checked_at > interval:
            self._start()
        if self.refused and moment >= self._repeat_due:
            self._repeat_due = moment + _LONGEST_PAUSE
            self._repeat()
        if self.link and moment >= self._marker_due:
            self._marker_due = moment + self._host.settings.refill_time / 4
            self._look_for_remote_clients(self.link)

    def _repeat(self) -> None:
        for _ in range(min(len(self.refused), _MOST_REPEATED)):
            request = self.refused.popleft()
            if not self._is_owed(request):
                continue
            if self.link is None:
                self.backlog.append(request)
            else:
                self.link.resumed_at = now()
                self._write(self.link, request, False)

    def _look_for_remote_clients(self, link: Link) -> None:
        """Learn of them while the marker is there to tell, so as to tell the next marker."""
        greeter, settings = self.dialer.greeter, self._host.settings

        def hear(reply: Any) -> None:
            greeter.remote |= reply == b"1"

        if not (greeter.remote or self._subscribed or settings.restart_guard is not None):
            self._ask(link, pack(("HGET", settings.state_key, "remote")), hear)

    def _ask(self, link: Link, command: bytes, hear: Callable[[Any], None]) -> None:
        """Put a question of the node's own, which needs no proof."""
        request = Request(command, self._index + 1, now(), lambda _: True, math.inf)
        request.wake = lambda _: hear(request.replies[self._index])
        self._write(link, request, False)

    def _write(self, link: Link, request: Request | None, more: bool) -> None:
        was_torn, link.torn, command = link.torn, True, b""
        if request is not None:
            link.unanswered.append(request)
            command = request.command
            if self._proved_at < request.since:
                request.since = self._proved_at
        try:
            if was_torn:
                raise InterruptedError(_TORN)
            if more:
                link.unsent += command
            else:
                link.write(command)
                if link.unsent:
                    self._host.changed = True
            link.torn = False
        except OSError as error:
            self._break(link, error)

    def _without_pushes(self, link: Link) -> Iterator[Any]:
        for reply in link.read():
            if type(reply) is list and reply[0] != b"pong":
                self._host.on_push(self._index, reply)
            elif link.unanswered:  # otherwise SUBSCRIBE was refused; timers cover for it
                yield reply

    def _refusal(self, request: Request, reply: ReplyError) -> LockUnavailable:
        if _CURABLE.search(str(reply)):
            raise ConnectionAbortedError(str(reply))
        if request.owed_since < math.inf:
            self.refused.append(request)
        return LockUnavailable(f"{self.dialer.address}: {reply}")

    def _break(self, link: Link, error: OSError) -> None:
        if isinstance(error, TimeoutError) and error.errno is None:
            raise error  # the caller's own, from a signal handler: our sockets have no timeout
        self._drop(link, error)

    def _drop(self, link: Link, cause: Exception) -> None:
        """Give up a link. What it left unanswered goes first on the next one."""
        self._host.changed = True
        self.link = None
        self._up_until = now()
        if isinstance(cause, InterruptedError):
            self._heard_at = -math.inf  # we broke it ourselves, which is no sign of a failover
        if self._up_until - link.opened_at > self._ttl:
            self._complained = False  # a new outage, not more of the last
        self.backlog.extendleft(reversed(link.unanswered))
        if isinstance(cause, TimeoutError):
            # It may yet deliver an acquire, so the release must be able to follow on it.
            self._hung = link
        else:
            spawn(link.close)
        if self._hung or isinstance(cause, RedlockError) or self._is_flapping(link, cause):
            self._fail(LockUnavailable(f"{self.dialer.address}: {cause}"))
        self._start()

    def _is_flapping(self, link: Link, cause: Exception) -> bool:
        young = self._up_until - link.opened_at < _LONGEST_PAUSE
        return young and self._redialled and not isinstance(cause, InterruptedError)

    def _fail(self, error: RedlockError) -> None:
        self.error = error
        waiting = list(self.backlog)
        self.backlog.clear()
        for request in waiting:
            self._refuse(request, error, repeat=True)

    def _refuse(self, request: Request, error: RedlockError, *, repeat: bool = False) -> None:
        request.answer(self._index, error)
        if request.owed_since <= self._up_until and self._is_owed(request):
            self.backlog.append(request)
            if self._hung and not repeat:
                with suppress(OSError):
                    self._hung.write(request.command)

    def _is_owed(self, request: Request) -> bool:
        return now() - request.since < max(request.owed_for, 2 * self._ttl)

    def _start(self) -> None:
        if not self._busy:
            spawn(self._work)
            self._busy = True

    def _work(self) -> None:
        """Dial or prove until the node is usable or nobody needs it. The node's own thread."""
        pause = _FIRST_PAUSE
        while True:
            if self.error is not None:
                self._complain()
                time.sleep(pause)
                pause = min(pause * 2, _LONGEST_PAUSE)
            if self.link is None:
                self._dial()
            else:
                self._prove(self.link)
            with self._host.mutex:
                if (
                    self.link is None
                    and not self.backlog
                    and now() - self._host.used_at > self._ttl
                ):
                    self.error = None  # old news: the next caller waits for a fresh attempt
                elif self.link is None:
                    continue
                self._busy = False
                return

    def _dial(self) -> None:
        began = now()
        try:
            link = self.dialer.dial(self._heard_at)
        except RedlockError as error:
            with self._host.mutex:
                self._fail(error)
            return
        with self._host.mutex:
            if twin := self._twin():
                link.close()
                self._fail(
                    ConfigurationError(
                        f"Lock nodes {twin} and {self.dialer.address} are one server, listed twice"
                    )
                )
                return
            if self._hung:
                spawn(self._hung.close)
            self._redialled = bool(self.backlog) and self._up_until > -math.inf
            self.link, self.error, self._hung = link, None, None
            self._host.greetings += 1
            self._host.changed = True
            link.unsent = self._host.subscription
            self.flush()
            self._resume(began)

    def _prove(self, link: Link) -> None:
        began, age = now(), 0.0
        cause: Exception | None = None
        # A link that only listens has no vote, and cannot put questions.
        on_link = None if self._subscribed else partial(self._call, link)
        try:
            if not self.dialer.still_primary(on_link):
                cause = ConnectionError("no longer the primary")
        except RedlockError as error:
            # With no new connection to be had, a working link to a lone server is proof enough.
            # One with replicas must show that they all still follow it.
            if on_link and self.dialer.needs_proof:
                began, followed = now(), self.dialer.followed_within(on_link)
                if followed is None or followed > self._ttl / 2:
                    cause = error
                age = followed or 0.0
        with self._host.mutex:
            if link is not self.link:
                return
            if cause is None:
                self._resume(began, age)
            else:
                self._drop(link, cause)

    def _call(self, link: Link, command: bytes) -> Any:
        replies, heard = [], threading.Event()

        def hear(reply: Any) -> None:
            replies.append(reply)
            heard.set()

        with self._host.mutex:
            if link is not self.link:
                return None
            self._ask(link, command, hear)
        # A link that hangs is given up by whoever reads it, and must then be dialled at once.
        end = now() + self._ttl
        while not heard.wait(_FIRST_PAUSE):
            if link is not self.link or now() > end:
                return None
        return replies[0]

    def _resume(self, checked_at: float, age: float = 0.0) -> None:
        self._checked_at, self._proved_at, self._proof_ends = checked_at, math.inf, math.inf
        if self.dialer.needs_proof:
            self._proved_at, self._proof_ends = checked_at - age, checked_at + self._proof_lasts
        while self.link is not None and self.backlog:
            self.link.resumed_at = now()
            self._write(self.link, self.backlog.popleft(), False)

    def _twin(self) -> Address | None:
        server = self.dialer.server
        for node in self._host.nodes:
            if node.link and server and server.is_same(node.dialer.server):
                return node.dialer.address
        return None

    def _complain(self) -> None:
        for listener in failure_listeners:
            outlive(partial(listener, self.dialer.address))
        if not self._complained and not self._subscribed:
            self._complained = True
            log.warning("A lock node is not voting: %s", self.error)
