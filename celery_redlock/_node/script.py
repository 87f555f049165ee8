"""Lua scripts and the bytes that call them."""

import hashlib
import os
from collections.abc import Sequence
from importlib import resources
from types import EllipsisType
from typing import Any, ClassVar

import hiredis

Argument = bytes | str | int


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

    def template(
        self, keys: Sequence[bytes | EllipsisType], *args: Argument | EllipsisType
    ) -> bytes:
        """Pack a frequent call in advance. With `%`, each `...` takes a length and its bytes."""
        hole = os.urandom(16)
        filled: list[Any] = [hole if part is ... else part for part in (*keys, *args)]
        command = self(filled[: len(keys)], *filled[len(keys) :]).replace(b"%", b"%%")
        return command.replace(b"$16\r\n" + hole.replace(b"%", b"%%"), b"$%d\r\n%b")
