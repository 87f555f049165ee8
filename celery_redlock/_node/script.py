"""Lua scripts and the bytes that call them."""

import hashlib
from collections.abc import Callable, Sequence
from importlib import resources
from typing import ClassVar

import hiredis

Argument = bytes | str | int

#: Turns a command into the bytes of the wire protocol.
pack: Callable[[tuple[Argument, ...]], bytes] = hiredis.pack_command  # type: ignore[assignment]


class Script:
    """One atomic step. It must be idempotent: a broken connection makes it run again."""

    #: Every connection loads these before its first request.
    sources: ClassVar[list[bytes]] = []

    def __init__(self, package: str, *files: str) -> None:
        folder = resources.files(package) / "lua"
        self.source = b"".join((folder / f"{name}.lua").read_bytes() for name in files)
        self.sha = hashlib.sha1(self.source, usedforsecurity=False).hexdigest().encode()
        self.sources.append(self.source)

    def __call__(self, keys: Sequence[bytes], *args: Argument) -> bytes:
        """Pack a call, once for all nodes."""
        return pack((b"EVALSHA", self.sha, len(keys), *keys, *args))
