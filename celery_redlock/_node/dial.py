"""Opening a connection to a node's primary, and checking that it can be trusted with locks.

Everything here blocks, so it runs in a thread of its own and never in a caller's.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import redis
from redis.connection import AbstractConnection

from .._base.chance import new_name
from .._base.clock import now
from .._base.errors import ConfigurationError, LockUnavailable, RedlockError
from .._base.threads import log
from . import memory, remote
from .address import Address, Endpoint
from .greeting import GREET, Greeter
from .link import Link
from .node import Proof
from .primary import Locator, UnknownService
from .script import Script, pack
from .server import Server, call, is_local, parse_info, read_info
from .settings import Settings

_VOUCH = Script(__package__, "vouch")
#: What INFO shows of a replica that keeps up: it reports each second, and is timed in whole ones.
_HEALTHY_LAG = 2

#: Sends a command on the node's link and waits for the reply. It returns an error if there is none.
type OnLink = Callable[[bytes], Any]

#: The nodes that this process, or the one that forked it, has used. Their settings were right
#: once, so whatever such a node refuses later is an outage.
used: set[Address] = set()


class Dialer:
    """Connects to one node."""

    def __init__(self, address: Address, settings: Settings) -> None:
        self.address = address
        self._settings = settings
        self.locator = Locator(address, settings)
        self.greeter = Greeter(address, settings)
        #: The process behind the latest connection.
        self.server: Server | None = None
        #: The replicas that it has had since that connection was made.
        self._replicas: set[str] = set()
        #: When a new connection last reached it.
        self._reached_at = 0.0
        self._name_field = f"name {address}"

    @property
    def needs_proof(self) -> bool:
        """Whether the server could stop being the primary without closing our connection."""
        return self.address.elected or bool(self.server and self.server.replicated)

    def dial(self, recent: bool) -> tuple[Link, Proof]:
        """Connect, greet and load the scripts. `recent` is as for `Greeter.greet`."""
        connection, began = None, now()
        try:
            connection, server = self._reach(self.locator.locate())
            self._refuse_unfit(server)
            # The other scripts come last. A service may move open links to a new primary, and
            # they must not find their scripts there before its guard is up.
            call(connection, "SCRIPT", "LOAD", GREET.source)
            server = self._examine(connection, server)
            self.greeter.greet(connection, server, recent)
            if (later := self._with_counts(connection, server)).flushes != server.flushes:
                self.greeter.greet_again(connection, later)
            if self.greeter.remote and server.named and self.address.kind == "server":
                remote.note_in_server(connection, self._settings.prefix)
                remote.note_on_host(server, self._settings.prefix)
            loads = [pack(("SCRIPT", "LOAD", source)) for source in Script.sources]
            connection.send_packed_command([b"".join(loads)])
            for _ in loads:
                connection.read_response()
            if self.address.fallbacks:
                state = self._settings.state_key
                call(connection, "EVALSHA", _VOUCH.sha, 1, state, self._name_field, server.identity)
        except Exception as error:  # noqa: BLE001  # credential providers raise what they like
            if connection:
                connection.disconnect()
            raise self._failure(error) from None
        if not server.named and self.address not in used:
            log.warning(
                "Lock node %s %s, so any broken connection to it counts as a failover, and holds "
                "new locks back for the restart guard. `celery redlock doctor` says more.",
                self.address,
                "gives no run_id" if server.info else "forbids INFO",
            )
        self.server, self._replicas = server, set(server.replicas)
        used.add(self.address)
        self._reached_at = began
        kind = memory.MemoryLink if self.address.kind == "memory" else Link
        return kind(connection), self._proof(began)

    def prove(self, on_link: OnLink | None) -> Proof:
        """Show that the link still leads to the primary. One that only listens has no `on_link`.

        Raises:
            ConnectionError: It does not.
            RedlockError: There is no telling.
        """
        began, ttl = now(), self._settings.ttl
        # While all its replicas follow it, none has been promoted. That costs no connection.
        if on_link and self._replicas and began - self._reached_at < ttl:
            lag = self._followed_within(on_link)
            if lag <= min(_HEALTHY_LAG, ttl / 6):
                return Proof(began - lag, began + ttl / 60)
        try:
            if not self.still_primary(on_link):
                raise ConnectionError("no longer the primary")
            self._reached_at = began
        except RedlockError:
            # With no new connection to be had, a working link to a lone server is proof enough.
            if on_link and self.needs_proof:
                began = now()
                if (lag := self._followed_within(on_link)) > ttl / 2:
                    raise
                return Proof(began - lag, began + ttl / 12)
        return self._proof(began) if on_link else Proof(math.inf, began + ttl / 3)

    def _proof(self, moment: float) -> Proof:
        ttl = self._settings.ttl
        return (
            Proof(moment, moment + ttl / 12) if self.needs_proof else Proof(math.inf, moment + ttl)
        )

    def still_primary(self, on_link: OnLink | None) -> bool:
        """Ask whether a new connection would reach the same server, fit and in the same term.

        Raises:
            RedlockError: There is no telling.
        """
        known, connection = self.server, None
        assert known  # noqa: S101  # only a connected node is proved
        try:
            endpoint = self.locator.locate()
            if self.address.elected and (known.named or endpoint != known.endpoint):
                return endpoint == known.endpoint
            connection, server = self._reach(endpoint)
            if known.named and not server.info:
                raise redis.ConnectionError("it refuses INFO")
            if self._unfitness(server) or not self.greeter.recognises(connection, server):
                return False
            if on_link and not server.named and not self._shares_data(connection, on_link):
                return False
        except Exception as error:  # noqa: BLE001
            raise self._failure(error) from None
        finally:
            if connection:
                connection.disconnect()
        self.server = replace(server, local=known.local)
        self._replicas.update(server.replicas)
        return True

    def _followed_within(self, on_link: OnLink) -> float:
        """Say how many seconds ago every replica that we have seen still followed."""
        known = self.server
        if not (known and known.named) or self.address.elected:
            return math.inf
        reply = on_link(pack(("INFO", "replication")))
        server = Server(known.endpoint, parse_info(reply) if type(reply) is bytes else {})
        if any(server.info.get(name) != known.info.get(name) for name in ("role", "master_replid")):
            return math.inf
        lags = server.replicas
        self._replicas.update(lags)
        return max((lags.get(replica, math.inf) for replica in self._replicas), default=0)

    def _shares_data(self, connection: AbstractConnection, on_link: OnLink) -> bool:
        """Ask whether the link sees a new connection's write, as an old primary would not."""
        key = self._settings.root + f"probe:{new_name()}".encode()
        try:
            call(connection, "SET", key, "", "PX", round(self._settings.ttl * 1000))
        except redis.exceptions.OutOfMemoryError:
            return True  # then it grants nothing either
        return bool(on_link(pack(("DEL", key))) == 1)

    def _reach(self, endpoint: Endpoint) -> tuple[AbstractConnection, Server]:
        """Connect by the node's first name or, failing that, by another name of the same process.

        The others may be different servers, each of which would grant the same lock.
        """
        try:
            return self._connect(self.address, endpoint)
        except (redis.RedisError, OSError) as error:
            failure = error
        for other in self.address.fallbacks:
            try:
                connection, server = self._connect(other, other.endpoints[0])
                vouched = call(connection, "HGET", self._settings.state_key, self._name_field)
            except redis.RedisError, OSError:
                continue
            if server.is_same(self.server) or (
                server.named and vouched == server.identity.encode()
            ):
                return connection, server
            connection.disconnect()
            failure = redis.ConnectionError(
                f"{failure} {other} answers, but is not known to be the same server."
            )
        raise failure

    def _connect(self, address: Address, endpoint: Endpoint) -> tuple[AbstractConnection, Server]:
        host, port = endpoint
        if address.kind == "memory":
            return memory.connect(host), Server(endpoint, memory.info(host))
        factory: Any = redis.SSLConnection if address.tls else redis.Connection
        place: dict[str, Any] = {"host": host, "port": port, "socket_keepalive": True}
        if not port:
            factory, place = redis.UnixDomainSocketConnection, {"path": host}
        timeout = self._settings.timeout
        connection = factory(
            **place,
            **address.options,
            socket_timeout=timeout,
            socket_connect_timeout=timeout,
            protocol=2,
        )
        return connection, Server(endpoint, read_info(connection))

    def _examine(self, connection: AbstractConnection, server: Server) -> Server:
        """Add what the guard depends on: where its clients may be, and whether it was flushed."""
        plain = self.address.kind == "server" and server.named
        local = plain and is_local(connection, server.info)
        return self._with_counts(connection, replace(server, local=local))

    def _with_counts(self, connection: AbstractConnection, server: Server) -> Server:
        if not server.named or self.address.kind == "memory":
            return server
        return replace(server, info=server.info | read_info(connection, "commandstats"))

    def _refuse_unfit(self, server: Server) -> None:
        if error := self._unfitness(server):
            raise error

    def _unfitness(self, server: Server) -> Exception | None:
        info = server.info
        if info.get("role") == "slave":
            return redis.ConnectionError("it is a replica")
        if info.get("redis_mode", info.get("server_mode")) == "sentinel":
            return ConfigurationError("it is a sentinel; use a sentinel:// URL")
        if info.get("cluster_enabled") == "1" and self.address.kind != "cluster":
            return ConfigurationError("it is part of a Cluster; use a redis+cluster:// URL")
        if server.evicts_anything and server.capped:
            return ConfigurationError(
                f"its maxmemory-policy {info['maxmemory_policy']} can evict a held lock; "
                "set it to noeviction or a volatile-* policy"
            )
        return None

    def _failure(self, error: Exception) -> RedlockError:
        explained = self._explain(error)
        return LockUnavailable(*explained.args) if self.address in used else explained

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
