"""Keeping one node connected. Whatever blocks is done in a short-lived thread."""

import math
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from .._base.clock import now
from .._base.errors import ConfigurationError, RedlockError
from .._base.forks import Owned
from .._base.threads import log, outlive, spawn
from . import remote
from .address import Address
from .dial import Dialer
from .link import Link
from .node import Node
from .nodes import Nodes
from .request import Request
from .script import pack
from .settings import Settings

#: Each is called, in a background thread, whenever a node is found to be down.
failure_listeners: list[Callable[[Address], object]] = []


class Connector(Owned):
    """Dials and proves when its node asks for that, and tells the node what came of it."""

    def __init__(
        self,
        settings: Settings,
        nodes: Nodes,
        node: Node,
        mutex: AbstractContextManager[Any],
        wake: Callable[[], None],
        subscribe: bytes,
    ) -> None:
        """`wake` is the I/O thread's. Each new link begins with the command `subscribe`, if any."""
        super().__init__()
        self._settings, self._nodes, self._node = settings, nodes, node
        self._mutex, self._wake, self._subscribe = mutex, wake, subscribe
        self.dialer = Dialer(node.address, settings)
        self.working = False
        self._marker_due = self._failed_at = -math.inf

    @property
    def is_busy(self) -> bool:
        """Whether the node has something left to answer, or a proof is about to ask it."""
        return self._node.is_busy or (self.working and self._node.link is not None)

    def step(self, moment: float, peers: Sequence[Connector]) -> None:
        """Begin whatever is due. The caller holds the mutex."""
        node = self._node
        if not self.working and (node.needs_link(moment) or node.needs_proof(moment)):
            job = partial(self._prove, node.link) if node.link else partial(self._dial, peers)
            spawn(self._work, job, name=f"connect {node.address}")
            self.working = True
        if node.link and moment >= self._marker_due:
            self._marker_due = moment + self._settings.refill_time / 4
            self._look_for_remote_clients()

    def _work(self, job: Callable[[], None]) -> None:
        if self._node.error:
            self._complain(self._node.error)
        outlive(job)
        with self._mutex:
            self.working = False
        self._wake()

    def _dial(self, peers: Sequence[Connector]) -> None:
        node = self._node
        try:
            link, proof = self.dialer.dial(node.was_just_used)
        except RedlockError as error:
            with self._mutex:
                node.failed(error)
            return
        server = self.dialer.server
        with self._mutex:
            twins = [
                p for p in peers if p._node.link and server and server.is_same(p.dialer.server)
            ]
            if twins:
                names = f"{twins[0].dialer.address} and {node.address}"
                node.retired.append(link)
                node.failed(ConfigurationError(f"Lock nodes {names} are one server, listed twice"))
            elif not self.inherited:
                link.unsent += self._subscribe
                node.connected(link, proof)

    def _prove(self, link: Link) -> None:
        try:
            proof = self.dialer.prove(None if self._subscribe else partial(self._ask, link))
        except (ConnectionError, RedlockError) as cause:
            with self._mutex:
                if link is self._node.link:
                    self._node.drop(cause)
        else:
            with self._mutex:
                if link is self._node.link:
                    self._node.proved(proof)

    def _ask(self, link: Link, command: bytes) -> Any:
        request = Request(command)
        with self._mutex:
            if link is not self._node.link:
                return None
            self._nodes.ask_one(self._node, request)
        self._wake()
        request.block(self._settings.ttl)
        return request.replies[self._node.index]

    def _look_for_remote_clients(self) -> None:
        """Learn of them while the marker is there to tell, so as to tell the next marker."""
        greeter, settings = self.dialer.greeter, self._settings
        if greeter.remote or self._subscribe or settings.restart_guard is not None:
            return
        request = Request(pack(("HGET", settings.state_key, "remote")))

        def hear() -> None:
            if b"1" in request.replies and (server := self.dialer.server):
                greeter.remote = True
                spawn(remote.note_on_host, server, settings.prefix, name="note")

        request.wake = hear
        self._nodes.ask_one(self._node, request)
        del self._nodes.pending[request]  # nobody sleeps on it

    def _complain(self, error: RedlockError) -> None:
        for listener in failure_listeners:
            outlive(partial(listener, self._node.address))
        # Once for each outage. A node that flaps is still in the same one.
        if now() - self._failed_at > self._settings.ttl and not self._subscribe:
            log.warning("A lock node is not voting: %s", error)
        self._failed_at = now()
