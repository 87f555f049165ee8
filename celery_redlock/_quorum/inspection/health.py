"""Judging a set of nodes: which of them vote, what is wrong, and what the set survives."""

from collections import Counter
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal

from ..._base.errors import ConfigurationError
from ..._node.probe import Probe, Probed
from ..._node.server import is_loopback
from ..votes import Quorum

_UNNAMED = (
    "every broken connection counts as a failover and pauses new locks; a failover that keeps "
    "its scripts goes unnoticed until a broken connection is made again"
)
#: The commands that locks can do without, and what that costs.
_DISPENSABLE = {
    "INFO": f"its eviction policy is unknown, and {_UNNAMED}",
    "PING": "a waiter's silent connection goes unnoticed",
    "PUBLISH": "waiters learn of their turn late",
    "SUBSCRIBE": "waiters learn of their turn late",
    "SCAN": "`list`, `show` and `release --claims` fail",
    "PTTL": "`list`, `show` and `release --claims` fail when they meet a claim",
}
#: Words in a refusal that is no matter of permissions, and the remedy.
_REMEDIES = {
    "maxmemory": "Free memory on it, or raise its maxmemory.",
    "MISCONF": "Let it write to its disk again, or turn its snapshots off.",
    "NOREPLICAS": "Bring its replicas back, or lower its min-replicas-to-write.",
    "read only": "List the primary instead.",
}


@dataclass(frozen=True)
class Finding:
    """Something that is wrong. An "error" keeps workers from starting or a node from voting."""

    level: Literal["error", "warning"]
    #: A node's address, a task's name, a setting, "quorum" or "tasks".
    subject: str
    problem: str
    fix: str


@dataclass(frozen=True)
class NodeHealth:
    """One node. Durations are seconds, and a fact that the node did not give is None."""

    #: It never holds credentials.
    address: str
    reachable: bool
    voting: bool
    latency: float | None
    version: str | None
    role: str | None
    uptime: int | None
    eviction_policy: str | None
    #: How long its restart guard still holds new locks back.
    guarded_for: float
    #: The commands that the library needs and the node refused.
    refused: tuple[str, ...]
    #: The node that is the same server, and has its vote.
    same_as: str | None


@dataclass(frozen=True)
class Fault:
    """Something that can happen, and whether the set-up is built for it."""

    fault: str
    survived: bool
    outcome: str


class Health:
    """One examination of all nodes, made side by side."""

    def __init__(self, quorum: Quorum) -> None:
        self._settings = settings = quorum.settings
        self._majority = quorum.majority
        with ThreadPoolExecutor(quorum.size) as threads:
            self._probed = list(threads.map(lambda a: Probe(a, settings).run(), settings.nodes))
        self.nodes = tuple(_describe(each, self._probed[:i]) for i, each in enumerate(self._probed))
        self._voting = sum(node.voting for node in self.nodes)
        self.has_quorum = self._voting >= self._majority

    def findings(self) -> Iterator[Finding]:
        """List what is wrong."""
        if not self.has_quorum:
            problem = (
                f"{self._voting} of {len(self.nodes)} nodes vote; a lock needs {self._majority}."
            )
            yield Finding("error", "quorum", problem, "Repair the nodes that are named below.")
        for node, probed in zip(self.nodes, self._probed, strict=True):
            yield from self._of_node(node, probed)
        yield from self._of_settings()

    def faults(self) -> Iterator[Fault]:
        """List what the set-up survives as it stands."""
        spare, ttl = self._voting - self._majority, self._settings.ttl
        servers = [probed.server for probed in self._probed if probed.server]
        yield Fault(
            "A node goes down",
            spare > 0,
            f"Locks go on with {spare} more down."
            if spare > 0
            else "Tasks wait and holders are stopped, with no overlap, until a majority is back.",
        )
        named = all(server.named for server in servers)
        if not self._guarded:
            outcome = "It may forget a holder and grant the key again."
        elif named:
            outcome = "It grants nothing new until its restart guard has passed."
        else:
            outcome = "Not proved: the guard needs the node to lose its scripts or break its links."
        yield Fault("A node restarts or fails over", self._guarded and named, outcome)
        evicts = any(not each.info or (each.evicts_anything and each.capped) for each in servers)
        yield Fault(
            "A node evicts keys",
            not evicts,
            "A held lock may be evicted." if evicts else "Holders' records cannot be evicted.",
        )
        yield Fault("A worker process dies", True, "Its locks are freed within a second.")
        yield Fault("A worker's host dies", True, f"Its locks are free within {ttl:g} s.")

    @property
    def _guarded(self) -> bool:
        guard = self._settings.restart_guard
        return guard is None or guard >= self._settings.ttl

    def _of_node(self, node: NodeHealth, probed: Probed) -> Iterator[Finding]:
        name, timeout = node.address, self._settings.timeout
        if probed.error:
            yield _of_error(node, probed)
        if node.same_as:
            problem = f"It is the same server as {node.same_as}, and one server has one vote."
            yield Finding("error", name, problem, "List independent servers in redlock_nodes.")
        yield from self._of_refusals(name, probed)
        server = probed.server
        if server and server.info and not server.named:
            fix = "Use a server whose INFO has a run_id, or check fencing tokens."
            yield Finding("warning", name, f"It gives no run_id, so {_UNNAMED}.", fix)
        if server and server.local and probed.remote and self._settings.restart_guard is None:
            problem = (
                "It looks local from here, but not to all its clients. If it loses its data while "
                "those are cut off and no other is at work, a new process takes the short guard."
            )
            fix = "Set redlock_restart_guard to the TTL."
            yield Finding("warning", name, problem, fix)
        if node.guarded_for:
            problem = f"Its restart guard holds new locks back for {node.guarded_for:.1f} s more."
            fix = "Wait. If this recurs, find out why the node restarts or is flushed."
            yield Finding("warning", name, problem, fix)
        if node.latency and node.latency > timeout / 4:
            problem = f"It takes {node.latency:.3f} s to answer, and may take {timeout:g} s."
            fix = "Move it closer, lighten its load, or raise redlock_node_timeout."
            yield Finding("warning", name, problem, fix)
        if server and server.evicts_anything and not server.capped:
            problem = f"Under {node.eviction_policy} it will be refused once it has a maxmemory."
            fix = "Set its maxmemory-policy to noeviction or a volatile-* policy."
            yield Finding("warning", name, problem, fix)

    def _of_refusals(self, name: str, probed: Probed) -> Iterator[Finding]:
        forbidden, root = [], self._settings.root.decode()
        remedies: dict[str, str] = {}
        for command, answer in probed.refused.items():
            if remedy := next((fix for word, fix in _REMEDIES.items() if word in answer), None):
                remedies[remedy] = answer
            elif cost := _DISPENSABLE.get(command):
                channels = f" &{root}*" if command in ("PUBLISH", "SUBSCRIBE") else ""
                fix = f"Allow +{command.lower()}{channels} in its user's ACL."
                yield Finding("warning", name, f"It refuses {command}, so {cost}.", fix)
            else:
                forbidden.append(command)
        for remedy, answer in remedies.items():
            yield Finding("error", name, f"It refuses writes: {answer}", remedy)
        if forbidden:
            rules = " ".join(f"+{command.lower()}" for command in forbidden)
            problem = f"It refuses {', '.join(forbidden)}: {probed.refused[forbidden[0]]}"
            yield Finding("error", name, problem, f"Allow {rules} ~{root}* in its user's ACL.")

    def _of_settings(self) -> Iterator[Finding]:
        size = len(self.nodes)
        if not self._guarded:
            problem = "It is off or below the TTL, so a node that restarts can cause an overlap."
            fix = "Remove the setting, unless every node saves each write before it answers."
            yield Finding("warning", "redlock_restart_guard", problem, fix)
        if size % 2 == 0:
            problem = f"{size} nodes survive no more failures than {size - 1}."
            yield Finding("warning", "redlock_nodes", problem, "Add a node, or remove one.")
        hosts = Counter(
            "localhost" if not port or is_loopback(host) else host
            for node in self._settings.nodes
            if node.kind == "server"
            for host, port in node.endpoints
        )
        for host, count in hosts.items():
            if count > 1 and size - count < self._majority:
                problem = f"{count} of {size} nodes are on {host}; the quorum would go with it."
                yield Finding("warning", "redlock_nodes", problem, "Give each its own host.")


def _describe(probed: Probed, earlier: Sequence[Probed]) -> NodeHealth:
    info, server = probed.info, probed.server
    twins = [str(other.address) for other in earlier if server and server.is_same(other.server)]
    role, uptime = info.get("role", info.get("redis_mode")), info.get("uptime_in_seconds")
    return NodeHealth(
        address=str(probed.address),
        reachable=server is not None,
        voting=not (probed.error or twins or probed.refused.keys() - _DISPENSABLE.keys()),
        latency=probed.latency,
        version=info.get("valkey_version", info.get("redis_version")),
        role={"master": "primary", "slave": "replica"}.get(role or "", role),
        uptime=int(uptime) if uptime else None,
        eviction_policy=info.get("maxmemory_policy"),
        guarded_for=probed.guarded_for,
        refused=tuple(probed.refused),
        same_as=twins[0] if twins else None,
    )


def _of_error(node: NodeHealth, probed: Probed) -> Finding:
    # The dialer's message starts with the address, and ends with the remedy where it has one.
    text = str(probed.error).partition(node.address)[2].partition(": ")[2]
    if node.role == "replica":
        return Finding("error", node.address, sentence(text), "List its primary instead.")
    if not isinstance(probed.error, ConfigurationError):
        fix = "Start the server, or correct its URL or the network on the way to it."
        return Finding("warning", node.address, sentence(text), fix)
    problem, _, fix = text.partition("; ") if node.reachable else (text, "", "")
    fix = fix or "Correct the credentials, database, service name or TLS options in its URL."
    return Finding("error", node.address, sentence(problem), sentence(fix))


def sentence(text: str) -> str:
    """Give an error's text a capital and a full stop."""
    return text[:1].upper() + text[1:] + ("" if text.endswith((".", "?")) else ".")
