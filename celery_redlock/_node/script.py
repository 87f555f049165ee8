"""Lua scripts and the bytes that call them."""

import hashlib
from collections.abc import Sequence
from importlib import resources
from typing import ClassVar

from hiredis import pack_command

Argument = bytes | str | int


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
        return pack_command((b"EVALSHA", self.sha, len(keys), *keys, *args))
