"""The greeting, by which each new connection settles from when its node may grant."""

import hashlib

import redis
from redis.connection import AbstractConnection

from . import remote
from .address import Address
from .script import Script
from .server import Server, call
from .settings import Settings

GREET = Script(__package__, "greet")


class Greeter:
    """Remembers enough of one node's marker to notice that the node has forgotten things."""

    def __init__(self, address: Address, settings: Settings) -> None:
        self._address, self._settings = address, settings
        self._born = b""
        self._identity: str | None = None
        #: Whether the node is known to have clients that may be unable to reach it for longer
        #: than the short guard. A marker that says so can be lost, so each client remembers it.
        self.remote = False

    def is_remote(self, server: Server) -> bool:
        """Say whether the short guard is ruled out, whatever the marker says."""
        # After a failover a holder may still be attached to the old primary, and not refill.
        return self.remote or not server.local or server.promoted or self._address.elected

    @property
    def _chooses_guard(self) -> bool:
        return self._settings.restart_guard is None and self._address.kind == "server"

    def greet(self, connection: AbstractConnection, server: Server, recent: bool) -> None:
        """Greet. `recent` says that an earlier link was in use within the last TTL."""
        settings, uptime = self._settings, server.uptime
        if not self.is_remote(server) and self._chooses_guard:
            self.remote = remote.is_noted(connection, server, settings.prefix)
        is_remote = self.is_remote(server)
        guard = settings.guard(remote=is_remote)
        if uptime and guard < settings.ttl and uptime < settings.ttl and server.loaded_data:
            uptime = 0  # a short guard is time to refill, and nobody could while it was loading
        # A new marker means lost data if the process is the same (a flush), or if leases that
        # the old one granted could still be live. Otherwise uptime tells all.
        command = GREET(
            [settings.state_key],
            server.identity,
            -1 if uptime is None else round(uptime * 1000),
            int(server.promoted or self._address.elected),
            int(is_remote),
            round(settings.guard(remote=False) * 1000),
            round(settings.guard(remote=True) * 1000),
            0 if settings.restart_guard is not None else round(settings.refill_time * 500),
            self._born if recent or self._identity == server.identity else b"",
            b"" if server.named else self._doubted(connection, server, recent),
            server.calls("swapdb"),
        )
        connection.send_packed_command([command])
        born, marked_remote = connection.read_response()
        self._born, self._identity, self.remote = b"%d" % born, server.identity, bool(marked_remote)
        if not server.named:
            call(connection, "SCRIPT", "LOAD", self._receipt(server, self._born))

    def greet_again(self, connection: AbstractConnection, server: Server) -> None:
        """Greet a server that was flushed during the greeting, which may have dated the marker."""
        self._born = b"0"
        self.greet(connection, server, recent=True)

    def recognises(self, connection: AbstractConnection, server: Server) -> bool:
        """Ask whether this is the process that was greeted last, in the same term."""
        if server.named:
            return server.identity == self._identity
        born = call(connection, "HGET", self._settings.state_key, "born")
        return bool(born == self._born) and self._has_receipt(connection, server, born)

    def _doubted(self, connection: AbstractConnection, server: Server, recent: bool) -> bytes:
        """Return the birth time of an unnamed server's marker if another process may have made it.

        A replica and a snapshot get the marker but, from Redis 7, not the loaded scripts. So each
        greeting leaves a script as its receipt. Some services do copy scripts, and there a link
        that broke while in use is the only sign of a failover.
        """
        born: bytes = call(connection, "HGET", self._settings.state_key, "born") or b""
        broke = recent and born == self._born
        return born if broke or not self._has_receipt(connection, server, born) else b""

    def _receipt(self, server: Server, born: bytes) -> bytes:
        # Where there is a replication id, it too changes with the process.
        facts = (self._settings.prefix, born, server.info.get("master_replid"))
        return b"return '%b'" % hashlib.sha256(repr(facts).encode()).hexdigest().encode()

    def _has_receipt(self, connection: AbstractConnection, server: Server, born: bytes) -> bool:
        sha = hashlib.sha1(self._receipt(server, born), usedforsecurity=False).hexdigest()
        try:
            call(connection, "EVALSHA", sha, 1, self._settings.state_key)
        except redis.exceptions.NoScriptError:
            return False
        return True
