"""Opening a connection to a node's primary, and checking that it can be trusted with locks.

Everything here blocks, so it runs in the node's own thread and never in a caller's.
"""

import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import redis
from redis.connection import AbstractConnection

from .._base.clock import now
from .._base.errors import ConfigurationError, LockUnavailable, RedlockError
from .._base.threads import log
from . import memory
from .address import Address, Endpoint
from .link import Link
from .primary import Locator, UnknownService
from .script import Script, pack
from .settings import Settings

_GREET = Script(__package__, "greet")


@dataclass(frozen=True)
class Server:
    """What INFO says of one Redis process. Empty where INFO is forbidden."""

    endpoint: Endpoint
    info: dict[str, str]

    @property
    def run_id(self) -> str:
        """Names the process."""
        return self.info.get("run_id", "")

    @property
    def identity(self) -> str:
        """Names the process and its current term as a primary."""
        return self.run_id + self.info.get("master_replid2", "").strip("0")

    @property
    def promoted(self) -> bool:
        """Whether it was once a replica."""
        return self.identity != self.run_id

    @property
    def loaded_data(self) -> bool:
        """Whether it may have read a snapshot or a log at its start. Redis 6.2 does not say."""
        keys = self.info.get("rdb_last_load_keys_loaded")
        unknown = keys is None and any(name.startswith("db") for name in self.info)
        return unknown or keys not in (None, "0") or self.info.get("aof_enabled") == "1"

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
        return self.promoted or self.info.get("repl_backlog_active", "0") != "0"

    def is_same(self, other: "Server | None") -> bool:
        """Say whether the two are known to be one process."""
        return bool(other and self.run_id and self.run_id == other.run_id)


class Dialer:
    """Connects to one node, and remembers enough to notice that it has forgotten things."""

    def __init__(self, address: Address, settings: Settings) -> None:
        self.address = address
        self._settings = settings
        self._locator = Locator(address, settings)
        self._born = b""
        #: The process behind the latest connection.
        self.server: Server | None = None

    @property
    def needs_proof(self) -> bool:
        """Whether the server could stop being the primary without closing our connection."""
        return self.address.elected or bool(self.server and self.server.replicated)

    def dial(self, heard_at: float) -> Link:
        """Connect, load the scripts and greet. `heard_at` is when the last link was last used."""
        connection = None
        try:
            connection, server = self._inspect(self._locator.locate())
            loads = [pack(("SCRIPT", "LOAD", source)) for source in Script.sources]
            connection.send_packed_command([b"".join(loads)])
            for _ in loads:
                connection.read_response()
            self._greet(connection, server, heard_at)
        except Exception as error:  # noqa: BLE001  # credential providers raise what they like
            if connection:
                connection.disconnect()
            raise self._explain(error) from None
        if not server.info and not self.server:
            log.warning(
                "Lock node %s forbids INFO, so a failover, a restart from a snapshot or "
                "an allkeys eviction policy would go unnoticed. Allow +info.",
                self.address,
            )
        self.server = server
        return memory.MemoryLink(connection) if self.address.kind == "memory" else Link(connection)

    def still_primary(self) -> bool:
        """Ask whether a new connection would reach the same server in the same term."""
        assert self.server  # noqa: S101  # only a connected node is proved
        try:
            endpoint = self._locator.locate()
            if self.address.elected:
                return endpoint == self.server.endpoint
            connection, server = self._inspect(endpoint)
        except Exception as error:  # noqa: BLE001
            raise self._explain(error) from None
        connection.disconnect()
        if server.identity != self.server.identity:
            return False
        self.server = server
        return True

    def _inspect(self, endpoint: Endpoint) -> tuple[AbstractConnection, Server]:
        host, port = endpoint
        if self.address.kind == "memory":
            return memory.connect(host), Server(endpoint, memory.INFO)
        factory: Any = redis.SSLConnection if self.address.tls else redis.Connection
        place: dict[str, Any] = {"host": host, "port": port, "socket_keepalive": True}
        if not port:
            factory, place = redis.UnixDomainSocketConnection, {"path": host}
        timeout = self._settings.timeout
        connection = factory(
            **place,
            **self.address.options,
            socket_timeout=timeout,
            socket_connect_timeout=timeout,
            protocol=2,
        )
        text = ""
        connection.send_command("INFO")
        with suppress(redis.ResponseError):
            text = connection.read_response().decode(errors="replace")
        server = Server(endpoint, dict(re.findall(r"(?m)^(\w+):(.*?)\r?$", text)))
        self._refuse_unfit(server)
        return connection, server

    def _refuse_unfit(self, server: Server) -> None:
        info = server.info
        if info.get("role") == "slave":
            raise redis.ConnectionError("it is a replica")
        if info.get("redis_mode", info.get("server_mode")) == "sentinel":
            raise ConfigurationError("it is a sentinel; use a sentinel:// URL")
        if info.get("cluster_enabled") == "1" and self.address.kind != "cluster":
            raise ConfigurationError("it is part of a Cluster; use a redis+cluster:// URL")
        if server.evicts_anything and server.capped:
            raise ConfigurationError(
                f"its maxmemory-policy {info['maxmemory_policy']} can evict a held lock; "
                "set it to noeviction or a volatile-* policy"
            )

    def _may_have_taken_over(self, server: Server) -> bool:
        return server.promoted or self.address.elected

    def _greet(self, connection: AbstractConnection, server: Server, heard_at: float) -> None:
        settings = self._settings
        # Uptime is the difference of two whole seconds, so it can overstate by one.
        uptime = max(0, int(server.info.get("uptime_in_seconds", 0)) - 1) * 1000
        promoted = self._may_have_taken_over(server)
        guard = settings.guard(self.address, promoted=promoted)
        if guard < settings.ttl and uptime < settings.ttl * 1000 and server.loaded_data:
            uptime = 0  # a short guard is time to refill, and nobody could while it was loading
        # A new marker means lost data if the process is the same (a flush), or if leases that
        # the old one granted could still be live. Otherwise uptime tells all.
        same = self.server is not None and self.server.identity == server.identity
        relied = same or now() - heard_at < settings.ttl
        call = _GREET(
            [settings.state_key],
            server.identity,
            -1 if server.promoted or not server.info else uptime,
            int(promoted),
            round(guard * 1000),
            self._born if relied else b"",
        )
        connection.send_packed_command([call])
        self._born = b"%d" % connection.read_response()

    def _explain(self, error: Exception) -> RedlockError:
        ours = (
            ConfigurationError,
            UnknownService,
            redis.AuthenticationError,
            redis.exceptions.NoPermissionError,
            TypeError,
        )
        causes = (
            "CERTIFICATE_VERIFY_FAILED",
            "DB index",
            "cluster support disabled",
            "NOPERM",
            "unknown command",
        )
        text = str(error)
        if "unknown command" in text:  # the server goes on to quote the arguments, even AUTH's
            text = text.partition(", with args")[0]
        if isinstance(error, ours) or any(cause in text for cause in causes):
            return ConfigurationError(f"Lock node {self.address} cannot be used: {text}")
        return LockUnavailable(f"{self.address}: {text}")
