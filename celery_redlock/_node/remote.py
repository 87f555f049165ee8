"""Remembering that a server has clients from elsewhere, once it has lost the marker that said so.

A server on loopback cannot show that a proxy leads to it, and its first client after the loss may
be a new process. So the fact is also kept in a loaded script, which outlasts a flush, and in a
file on the server's host, which outlasts a restart. Neither can do more than lengthen the guard.
"""

import hashlib
from contextlib import suppress
from pathlib import Path

import redis
from redis.connection import AbstractConnection

from .server import Server, call, is_loopback

#: All users of a host share it, and it outlasts a reboot.
FOLDER = Path("/var/tmp")  # noqa: S108


def note_in_server(connection: AbstractConnection, prefix: str) -> None:
    """Load the script."""
    call(connection, "SCRIPT", "LOAD", _script(prefix))


def note_on_host(server: Server, prefix: str) -> None:
    """Make the file, if the server may be on this host."""
    host, port = server.endpoint
    if "tcp_port" in server.info and (is_loopback(host) or not port):
        with suppress(OSError):
            _file(server, prefix).touch(exist_ok=False)


def is_noted(connection: AbstractConnection, server: Server, prefix: str) -> bool:
    """Look for either. What cannot be ruled out is taken to be there."""
    sha = hashlib.sha1(_script(prefix), usedforsecurity=False).hexdigest()
    try:
        return _file(server, prefix).exists() or call(connection, "SCRIPT", "EXISTS", sha) == [1]
    except redis.ResponseError:
        return True


def _script(prefix: str) -> bytes:
    return b"return 'remote %b'" % _digest(prefix).encode()


def _file(server: Server, prefix: str) -> Path:
    facts = [server.info.get(name) for name in ("tcp_port", "executable", "config_file")]
    return FOLDER / f"celery-redlock-remote-{_digest([prefix, *facts])}"


def _digest(facts: object) -> str:
    return hashlib.sha256(repr(facts).encode()).hexdigest()[:16]
