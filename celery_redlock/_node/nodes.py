"""The transport's state: every node, and the requests that someone waits for."""

from collections.abc import Callable, Sequence

from .._base import clock
from .._base.errors import LockUnavailable
from .node import Node
from .request import Request
from .settings import Settings

#: How exactly timeouts are kept.
TICK = 0.01


class Nodes:
    """Has no thread and never blocks, so the simulation can drive it in virtual time."""

    def __init__(self, settings: Settings, now: Callable[[], float] = clock.now) -> None:
        self._timeout, self._now = settings.timeout, now
        self.all = [Node(settings, index, now) for index in range(len(settings.nodes))]
        #: The awaited requests that are not done.
        self.pending: dict[Request, None] = {}
        self._expiry_due = 0.0

    def send(self, requests: Sequence[Request]) -> bool:
        """Write to every node, in one call for each. Say whether that leaves nothing urgent."""
        nodes, moment, smooth = self.all, self._now(), True
        for request in requests:
            for each in (request.ahead, request) if request.ahead else (request,):
                each.begin(len(nodes), moment, self.pending)
                for node in nodes:
                    node.send(each)
        for node in nodes:
            smooth &= node.flush()
        for request in requests:
            if not request.awaited:
                request.finish()
        return smooth

    def ask_one(self, node: Node, request: Request) -> None:
        """Put a question of the transport's own on a node's link. It needs no proof."""
        assert node.link  # noqa: S101
        request.begin(len(self.all), self._now(), self.pending)
        for other in self.all:
            if other is not node:
                request.answer(other.index, False)
        node.link.add(request)

    def by_fileno(self) -> dict[int, Node]:
        """List the nodes that have a link."""
        return {link.fileno: node for node in self.all if (link := node.link)}

    def check(self) -> None:
        """Give up broken and hung links, and end the requests whose time is up."""
        moment = self._now()
        for node in self.all:
            node.check(moment)
        if moment < self._expiry_due:
            return
        self._expiry_due = moment + TICK / 2
        late = [r for r in self.pending if moment - r.sent_at >= min(r.timeout, self._timeout)]
        for node in self.all if late else ():
            while node.receive():  # this process may be the one that stalled
                pass
        for request in late:
            self.give_up(request, "no answer in time")

    def give_up(self, request: Request, reason: str) -> None:
        """Answer for the nodes that have not."""
        for node in self.all:
            request.answer(node.index, LockUnavailable(f"{node.address}: {reason}"))
        self.pending.pop(request, None)
        request.finish()
