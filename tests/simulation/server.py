"""A node: the library's real scripts, run by Lua 5.1 on an emulated Redis."""

import hashlib
from pathlib import Path

from hiredis import ReplyError
from lupa.lua51 import LuaRuntime

from celery_redlock._node import greeting  # noqa: F401  # registers the greeting
from celery_redlock._node.script import Script
from celery_redlock._quorum import locking  # noqa: F401  # registers the other scripts

_lua = LuaRuntime(encoding=None).execute(Path(__file__).with_name("redis.lua").read_bytes())
_execute, parse = _lua[b"execute"], _lua[b"parse"]
for _source in Script.sources:
    _lua[b"load"](hashlib.sha1(_source).hexdigest().encode(), _source)


class Server:
    def __init__(self, name, timeline, clock):
        self.name, self.clock, self._timeline = name, clock, timeline
        #: Rises at each restart, which breaks every connection.
        self.life = 0
        #: In true time: when it listens again, and when it has lost data.
        self.up_at, self.crashes = 0.0, []
        self._started = clock.read() - 86_400
        self._data, self._snapshot = _lua[b"empty"](), None

    def execute(self, command):
        reply = _execute(self._data, self.micros(), command)
        return reply if type(reply) in (int, bytes) else _reply(reply)

    def micros(self):
        return int(self.clock.read() * 1e6)

    def info(self):
        uptime = int(self.clock.read()) - int(self._started)
        return {
            "run_id": f"{self.name}.{self.life}",
            "uptime_in_seconds": str(uptime),
            "cmdstat_info": "calls=1",
        }

    def names(self):
        """List its keys and hash fields."""
        return list(_lua[b"names"](self._data, self.micros()).values())

    def save(self):
        self._timeline.note(self.name, "saves a snapshot")
        self._snapshot = _lua[b"copy"](self._data)

    def restart(self, downtime):
        """Crash, and come back with the last snapshot or with nothing."""
        self._timeline.note(self.name, f"crashes, and is down for {downtime:.4f}")
        self.life += 1
        self.crashes.append(self._timeline.now)
        self.up_at = self._timeline.now + downtime
        self._started = self.clock.read() + downtime * self.clock.rate
        self._data, self._snapshot = self._snapshot or _lua[b"empty"](), None

    def evict(self):
        """Drop every key that has a TTL, as a volatile-* policy may."""
        self._timeline.note(self.name, "evicts")
        _lua[b"evict"](self._data)


def _reply(value):
    if value is None or value is False:
        return None
    if isinstance(value, int | float):
        return int(value)
    if isinstance(value, bytes):
        return value
    if error := value[b"err"]:
        return ReplyError(error.decode())
    return [_reply(value[index + 1]) for index in range(len(value))]
