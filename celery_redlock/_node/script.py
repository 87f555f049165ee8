"""Lua scripts and the bytes that call them."""

import hashlib
from collections.abc import Sequence
from importlib import resources
from typing import ClassVar

import hiredis

type Argument = bytes | str | int


def pack(command: tuple[Argument, ...]) -> bytes:
    """Turn a command into the bytes of the wire protocol."""
    # hiredis takes numbers too, but crashes if a signal handler raises while it formats one.
    if int in map(type, command):
        command = tuple([b"%d" % part if type(part) is int else part for part in command])
    return hiredis.pack_command(command)  # type: ignore[arg-type, no-any-return]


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
        return pack((b"EVALSHA", self.sha, b"%d" % len(keys), *keys, *args))
