"""Examining a node. A probe never greets, so it cannot start or prolong a restart guard."""

from dataclasses import dataclass, field
from typing import Any

import redis
from redis.connection import AbstractConnection

from .._base.clock import now
from .._base.errors import RedlockError
from .address import Address
from .dial import Dialer
from .script import Script
from .server import Server

_PROBE = Script(__package__, "probe")


@dataclass
class Probed:
    """What a probe found. Durations are seconds."""

    address: Address
    #: None if no connection was made.
    server: Server | None = None
    #: Why a worker could not connect to it, or would refuse it.
    error: RedlockError | None = None
    latency: float | None = None
    guarded_for: float = 0.0
    #: Whether its marker says that some client may be on another host.
    remote: bool = False
    #: Each command that the node refused, with its answer.
    refused: dict[str, str] = field(default_factory=dict)

    @property
    def info(self) -> dict[str, str]:
        """What INFO said. Empty if it is forbidden, or if no connection was made."""
        return self.server.info if self.server else {}


class Probe(Dialer):
    """Connects as a worker would, but goes on to describe a server that a worker refuses."""

    def run(self) -> Probed:
        """Examine the node, on a connection of its own."""
        self._found = found = Probed(self.address)
        connection = None
        try:
            connection, found.server = self._reach(self.locator.locate())
            if unfit := self._unfitness(found.server):
                found.error = self._explain(unfit)
            found.latency = min(self._round_trip(connection) for _ in range(3))
            if found.error is None:
                found.server = self._examine(connection, found.server)
                self._try_commands(connection, found.server)
        except Exception as error:  # noqa: BLE001  # credential providers raise what they like
            found.error = self._explain(error)
        finally:
            if connection:
                connection.disconnect()
        return found

    def _round_trip(self, connection: AbstractConnection) -> float:
        began = now()
        self._try(connection, "PING")
        return now() - began

    def _try_commands(self, connection: AbstractConnection, server: Server) -> None:
        found, settings = self._found, self._settings
        scratch, channel = settings.root + b"probe", settings.root + b"room:probe"
        if not server.info:
            found.refused["INFO"] = "it is forbidden"
        if self._try(connection, "SCRIPT|LOAD", _PROBE.source):
            keys = (settings.state_key, scratch)
            if reply := self._try(connection, "EVALSHA", _PROBE.sha, 2, *keys, channel):
                guard_ms, marked, remote, *errors = reply
                found.remote = bool(remote)
                found.guarded_for = max(guard_ms / 1000, self._coming_guard(server, marked), 0)
                found.refused |= {name.decode(): text.decode() for name, text in errors}
        self._try(connection, "SCAN", 0, "MATCH", "", "COUNT", 1)
        self._try(connection, "SUBSCRIBE", channel)

    def _try(self, connection: AbstractConnection, command: str, *args: object) -> Any:
        connection.send_command(*command.split("|"), *args)
        try:
            return connection.read_response()
        except redis.ResponseError as error:
            self._found.refused[command] = str(error)
            return None

    def _coming_guard(self, server: Server, marked: bool) -> float:
        """Say how long the guard holds if nobody has greeted the node since it lost its data."""
        guard = self._settings.guard(remote=self._found.remote or self.greeter.is_remote(server))
        if not marked and server.uptime is None:
            return guard
        uptime = server.info.get("uptime_in_seconds")
        return guard - int(uptime) if uptime and server.named else 0.0
