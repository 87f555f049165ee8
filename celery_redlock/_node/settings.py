"""Everything that the users of one set of locks agree on."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from .._base.errors import ConfigurationError
from .._base.values import Duration, seconds
from .address import Address, parse_nodes

#: The version of the key layout. As a hash tag it also keeps all keys in one Cluster slot.
FORMAT = "{v1}"
#: Long enough for live holders on this host to notice a restart and refill the node.
LOCAL_GUARD = 2.0
_SWITCHES = {"true": True, "on": True, "yes": True, "false": False, "off": False, "no": False}


@dataclass(frozen=True)
class Settings:
    """Clean settings. Durations are seconds."""

    nodes: tuple[Address, ...]
    ttl: float
    prefix: str
    #: None chooses by where the node's clients are.
    restart_guard: float | None
    #: How long a node may take to answer.
    timeout: float

    @classmethod
    def parse(
        cls,
        nodes: str | Iterable[str],
        ttl: Duration = 30,
        prefix: str = "redlock",
        restart_guard: bool | Duration = True,
        node_timeout: Duration | None = None,
        node_options: Mapping[str, Any] | None = None,
    ) -> Settings:
        """Check and clean what the user gave."""
        ttl = seconds("ttl", ttl, least=0.1)
        if not isinstance(prefix, str) or not prefix.strip() or "{}" in prefix:
            raise ConfigurationError(
                f"prefix must be text, not empty, without {{}}; got {prefix!r}"
            )
        if not isinstance(node_options, Mapping | None):
            raise ConfigurationError("node_options must be a dict of connection options")
        switch = _SWITCHES.get(str(restart_guard).strip().lower())
        guard = None if switch else seconds("restart_guard", restart_guard if switch is None else 0)
        timeout = min(2.0, ttl / 3)
        if node_timeout is not None:
            timeout = seconds("node_timeout", node_timeout, least=0.001)
            if timeout > ttl / 3:
                raise ConfigurationError(
                    f"node_timeout must be at most a third of the ttl of {ttl:g} s, "
                    f"or one slow node could cost a lease; got {timeout:g} s"
                )
        return cls(parse_nodes(nodes, node_options or {}), ttl, prefix.strip(), guard, timeout)

    @property
    def root(self) -> bytes:
        """What every Redis key and channel starts with."""
        return f"{self.prefix}:{FORMAT}:".encode()

    @property
    def state_key(self) -> bytes:
        """The hash that holds the node's marker and every key's record."""
        return self.root + b"state"

    @property
    def in_memory(self) -> bool:
        """Whether some node exists only in this process."""
        return any(address.kind == "memory" for address in self.nodes)

    @property
    def poll_interval(self) -> float:
        """How often background threads look at things."""
        return min(0.1, self.ttl / 40)

    @property
    def renew_interval(self) -> float:
        """How often leases are renewed."""
        return self.ttl / 6

    @property
    def grace(self) -> float:
        """How long before a lease expires its holder is told to stop."""
        return min(2.0, self.ttl / 5)

    @property
    def refill_time(self) -> float:
        """How long holders have to put their leases back: the shortest guard, if there is one.

        No URL rules the short guard out, since another client may be the first to meet the node.
        """
        return self.guard(remote=False) or math.inf

    def guard(self, *, remote: bool) -> float:
        """Say how long a node that may have forgotten leases must grant nothing."""
        if self.restart_guard is not None:
            return self.restart_guard
        return self.ttl if remote else min(LOCAL_GUARD, self.ttl)
