"""One node as this process sees it: which link it has, and what it is still to be sent."""

import math
import re
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from hiredis import ReplyError

from .._base.errors import LockUnavailable, RedlockError
from .link import INTERRUPTED, Link
from .request import Request
from .settings import Settings

# Errors that a new connection cures: it finds the primary, loads the scripts and greets.
_CURABLE = re.compile("NOSCRIPT|FLUSHED|READONLY|MOVED|LOADING|MASTERDOWN|CLUSTERDOWN|NOAUTH")
_FIRST_PAUSE, _LONGEST_PAUSE = 0.02, 0.25
_MOST_OWED, _MOST_REPEATED = 20_000, 200


class Proof(NamedTuple):
    """That a link leads to the primary."""

    #: When that was last true for certain. Infinite if no other server could take its place.
    at: float
    next_due: float


class Node:
    """Keeps requests in order across links. It never blocks, and leaves connecting to its owner.

    A caller may be interrupted in `send`, `flush` and `receive`. The rest is for the I/O thread.
    """

    def __init__(self, settings: Settings, index: int, now: Callable[[], float]) -> None:
        self.index, self.address = index, settings.nodes[index]
        self._ttl, self._timeout, self._now = settings.ttl, settings.timeout, now
        self._proof_lasts = settings.renew_interval
        self.link: Link | None = None
        #: Why the node is down. While this is set, nobody waits for it.
        self.error: RedlockError | None = None
        #: How many links it has had. A rise means that it may have restarted.
        self.links_opened = 0
        #: Links that have been given up, for the owner to close.
        self.retired: list[Link] = []
        #: On a subscription, what has been published.
        self.messages: list[list[Any]] | None = None
        #: Requests that wait for a link or a proof, and those owed to a node that is down.
        self._queued: deque[Request] = deque(maxlen=_MOST_OWED)
        #: Owed requests that the server refused, as it does writes when it is out of memory.
        self._refused: deque[Request] = deque(maxlen=_MOST_OWED)
        self._hung: Link | None = None
        self._proof = Proof(math.inf, math.inf)
        self._proof_ends = math.inf
        self._used_at = self._heard_at = self._opened_at = self._resumed_at = -math.inf
        self._up_until = self._dial_due = self._repeat_due = -math.inf
        self._pause = _FIRST_PAUSE
        #: Whether the link began by repeating requests that its predecessor failed.
        self._redialled = False

    def send(self, request: Request) -> None:
        """Have the request written by the next `flush` or as soon as possible, or fail it."""
        self._used_at = request.sent_at
        if self.link and not self._queued and request.sent_at < self._proof_ends:
            self._add(self.link, request)
        elif self.error is None:
            self._queued.append(request)
        elif self._fail(request, self.error) and self._hung:
            # The hung link may yet deliver an acquire, so the release must follow on it too.
            self._hung.unsent += request.command
            self._hung.flush()

    def flush(self) -> bool:
        """Write. Say whether that leaves nothing urgent for the I/O thread."""
        return self.link.flush() and not self._queued if self.link else self.error is not None

    def receive(self) -> bool:
        """Hand the replies that have arrived to their requests. Say whether there were any."""
        return self.link is not None and self.link.receive(self._deliver)

    def check(self, moment: float) -> None:
        """Give up a link that is broken or hung, and repeat what the server has refused."""
        if (link := self.link) is None:
            return
        if self._refused and moment >= self._repeat_due:
            self._repeat_due = moment + _LONGEST_PAUSE
            count = min(len(self._refused), _MOST_REPEATED)
            for request in filter(self._is_owed, [self._refused.popleft() for _ in range(count)]):
                self._resumed_at = moment
                self._add(link, request)
        link.flush()
        # This process may be the one that stalled, so the node is late only if nothing has come.
        late = moment - self._timeout
        if link.unanswered and max(link.unanswered[0].sent_at, self._resumed_at) < late:
            if not self.receive() and link.failure is None:
                self.drop(TimeoutError("no answer in time"))
        if link is self.link and link.failure is not None:
            self.drop(link.failure)

    def needs_link(self, moment: float) -> bool:
        """Say whether it is time to dial."""
        return self.link is None and moment >= self._dial_due

    def needs_proof(self, moment: float) -> bool:
        """Say whether it is time to show that the link still leads to the primary."""
        # An idle link is proved by its next request, or its proofs would keep a thread for ever.
        due = self._proof.next_due <= moment < self._used_at + self._ttl
        return self.link is not None and (due or bool(self._queued))

    @property
    def was_just_used(self) -> bool:
        """Whether a lease that it granted over an earlier link could still be live."""
        return self._now() - self._heard_at < self._ttl

    @property
    def is_owed_anything(self) -> bool:
        """Whether it has requests left to get."""
        return bool(self._queued or self._refused)

    @property
    def is_busy(self) -> bool:
        """Whether it is not known to be down, and has something left to answer."""
        return bool((self.link and self.link.unanswered) or (self._queued and not self.error))

    def connected(self, link: Link, proof: Proof) -> None:
        """Begin to use a new link."""
        self.retired += filter(None, [self._hung])
        self._redialled = bool(self._queued) and self.links_opened > 0
        self.link, self.error, self._hung, self._opened_at = link, None, None, self._now()
        self.links_opened += 1
        self.proved(proof)

    def proved(self, proof: Proof) -> None:
        """Go on using the link, and write what has waited for that."""
        assert self.link  # noqa: S101
        self._proof, self._proof_ends = proof, max(proof.at + self._proof_lasts, proof.next_due)
        if self._queued:
            self._resumed_at = self._now()
        while self._queued:
            self._add(self.link, self._queued.popleft())
        self.link.flush()

    def failed(self, error: RedlockError) -> None:
        """Count the node as down until it has a new link."""
        self._pause = min(self._pause * 2, _LONGEST_PAUSE) if self.error else _FIRST_PAUSE
        self.error, self._dial_due = error, self._now() + self._pause
        waiting = [*self._refused, *self._queued]
        self._refused.clear()
        self._queued.clear()
        for request in waiting:
            self._fail(request, error)

    def drop(self, cause: Exception) -> None:
        """Give up the link. What it left unanswered goes first on the next one."""
        link, self.link, self._up_until = self.link, None, self._now()
        assert link  # noqa: S101
        self._queued.extendleft(reversed(link.unanswered))
        if isinstance(cause, TimeoutError):
            self._hung = link
        else:
            self.retired.append(link)
        flapping = self._redialled and self._up_until - self._opened_at < _LONGEST_PAUSE
        if cause is INTERRUPTED:
            self._heard_at = -math.inf  # we broke it ourselves, which is no sign of a failover
        elif self._hung or flapping or isinstance(cause, RedlockError):
            self.failed(LockUnavailable(f"{self.address}: {cause}"))

    def disconnect(self) -> None:
        """Give up the links on purpose, and with them all that is owed but not awaited."""
        if self.link:
            self.drop(INTERRUPTED)
        self.retired += filter(None, [self._hung])
        awaited = [request for request in self._queued if not request.done]
        self._refused.clear()
        self._queued.clear()
        self._queued += awaited
        self._hung = self.error = None

    def _add(self, link: Link, request: Request) -> None:
        if self._proof.at < request.since:
            request.since = self._proof.at
        link.add(request)

    def _deliver(self, link: Link, reply: Any) -> None:
        if self.messages is not None:
            if type(reply) is list and reply[0] != b"pong":
                self.messages.append(reply)
                return
            if not link.unanswered:  # SUBSCRIBE was refused; timers cover for it
                return
        request = link.unanswered[0]
        if type(reply) is ReplyError:
            if _CURABLE.search(str(reply)):
                raise ConnectionAbortedError(str(reply))
            if request.owed_since < math.inf:
                self._refused.append(request)
            reply = LockUnavailable(f"{self.address}: {reply}")
        request.answer(self.index, reply)
        link.unanswered.popleft()
        self._heard_at = self._used_at

    def _fail(self, request: Request, error: RedlockError) -> bool:
        """Answer for a node that is down. Say whether the request is kept for its return."""
        request.answer(self.index, error)
        if owed := request.owed_since <= self._up_until and self._is_owed(request):
            self._queued.append(request)
        return owed

    def _is_owed(self, request: Request) -> bool:
        return self._now() - request.sent_at < max(request.owed_for, 2 * self._ttl)
