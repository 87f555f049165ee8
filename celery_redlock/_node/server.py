"""What a Redis process shows of itself. What it does not show is assumed to be the worst."""

import ipaddress
import re
from dataclasses import dataclass
from typing import Any

import redis
from redis.connection import AbstractConnection

from .address import Endpoint
from .script import Argument, pack


@dataclass(frozen=True)
class Server:
    """One Redis process."""

    endpoint: Endpoint
    #: What INFO says. Empty where it is forbidden.
    info: dict[str, str]
    #: Whether it takes clients only from its own host, and has ours with no proxy in between.
    local: bool = False

    @property
    def named(self) -> bool:
        """Whether INFO tells it from other processes. Some services give no `run_id`, or 0."""
        return bool(self.info.get("run_id", "").strip("0"))

    @property
    def identity(self) -> str:
        """Names the process and its current term as a primary, if it is `named`."""
        return self.info.get("run_id", "") + self.info.get("master_replid2", "").strip("0")

    @property
    def promoted(self) -> bool:
        """Whether it was once a replica."""
        return bool(self.info.get("master_replid2", "").strip("0"))

    @property
    def loaded_data(self) -> bool:
        """Whether it may have read a snapshot or a log at its start. Redis 6.2 does not say."""
        keys = self.info.get("rdb_last_load_keys_loaded")
        unknown = keys is None and any(name.startswith("db") for name in self.info)
        return unknown or keys not in (None, "0") or self.info.get("aof_enabled") == "1"

    @property
    def flushes(self) -> int:
        """Count the commands that may have emptied a database, or erased the count of those."""
        names = ["flushall", "flushdb", "swapdb", "config|resetstat"]
        if not self.local:  # Redis 6.2 counts all of CONFIG together, even that of `is_local`
            names.append("config")
        return sum(map(self.calls, names))

    @property
    def uptime(self) -> float | None:
        """For how many seconds it has surely forgotten nothing, if that can be told."""
        counts = any(name.startswith("cmdstat_") for name in self.info)
        if not self.named or self.promoted or not counts or self.flushes:
            return None
        # It is the difference of two whole seconds, so it can overstate by one.
        return max(0, int(self.info.get("uptime_in_seconds", 0)) - 1)

    @property
    def evicts_anything(self) -> bool:
        """Whether its eviction policy takes keys without a TTL too, once it is `capped`."""
        return self.info.get("maxmemory_policy", "").startswith("allkeys")

    @property
    def capped(self) -> bool:
        """Whether it has a memory limit."""
        return self.info.get("maxmemory") != "0"

    @property
    def replicated(self) -> bool:
        """Whether some other process could take its place."""
        backlog = self.info.get("repl_backlog_active", "0") != "0"
        return not self.named or self.promoted or backlog

    @property
    def replicas(self) -> dict[str, int]:
        """By each replica's address, the seconds within which it was last heard to follow."""
        lines = (text for name, text in self.info.items() if re.fullmatch(r"slave\d+", name))
        found = (re.match(r"(.*),state=online,.*\blag=(\d+)", line) for line in lines)
        return {match[1]: int(match[2]) + 1 for match in found if match}

    def calls(self, command: str) -> int:
        """Say how often it has run a command."""
        match = re.match(r"calls=(\d+)", self.info.get(f"cmdstat_{command}", ""))
        return int(match[1]) if match else 0

    def is_same(self, other: Server | None) -> bool:
        """Say whether the two are known to be one process."""
        return bool(other and self.named and self.info["run_id"] == other.info.get("run_id"))


def call(connection: AbstractConnection, *command: Argument) -> Any:
    """Run a command and wait for its reply."""
    connection.send_packed_command([pack(command)])
    return connection.read_response()


def parse_info(text: bytes) -> dict[str, str]:
    """Read the reply to INFO."""
    return dict(re.findall(r"(?m)^([\w|]+):(.*?)\r?$", text.decode(errors="replace")))


def read_info(connection: AbstractConnection, *section: str) -> dict[str, str]:
    """Run INFO. Return nothing if it is forbidden."""
    try:
        return parse_info(call(connection, "INFO", *section) or b"")
    except redis.ResponseError as error:
        if str(error).startswith("BUSY"):
            raise
        return {}


def is_local(connection: AbstractConnection, info: dict[str, str]) -> bool:
    """Ask whether the server takes clients only from its own host, and has ours directly."""
    sock: Any = connection._sock
    peer = sock.getpeername()
    if isinstance(peer, str):
        ours = [f"{peer}:0", f"[{peer}:0]:0"]  # the second is Valkey 9's spelling
    elif is_loopback(peer[0]):
        host, port = sock.getsockname()[:2]
        ours = [f"[{host}]:{port}" if ":" in host else f"{host}:{port}"]
    else:
        return False
    if connection.username or connection.credential_provider:
        return False  # the minimal ACL forbids these questions, and the server would log each
    try:
        # Behind a proxy or a tunnel, the server sees the address of that.
        seen = call(connection, "CLIENT", "INFO")
        if not any(f" addr={each} ".encode() in seen for each in ours):
            return False
        binds = call(connection, "CONFIG", "GET", "bind")[1].decode().split()
        if binds and all(is_loopback(host.lstrip("-")) for host in binds):
            return True
        protected = call(connection, "CONFIG", "GET", "protected-mode")[1] == b"yes"
        no_tcp = info.get("tcp_port") == "0"
    except redis.ResponseError, IndexError:
        return False
    # A password turns protected mode off. Before Redis 7, so does any `bind`.
    lifted = connection.password or (binds and info.get("redis_version", "").startswith("6."))
    return no_tcp or (protected and not lifted)


def is_loopback(host: str) -> bool:
    """Say whether a name or an address stands for this host."""
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
