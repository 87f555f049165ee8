"""A resource that refuses old fencing tokens, on a Redis that is not a lock node.

It is a server, because a writer that is frozen inside an SQLite transaction would block the rest.
"""

import json
from typing import NamedTuple

import redis

# The comparison and the write are one step, and the store itself records the outcome.
_WRITE = """
local accepted = 1
for _, key in ipairs(KEYS) do
  if tonumber(redis.call('GET', key) or 0) > tonumber(ARGV[1]) then accepted = 0 end
end
for _, key in ipairs(accepted == 1 and KEYS or {}) do redis.call('SET', key, ARGV[1]) end
redis.call('HSET', 'writes', ARGV[2], '[' .. ARGV[1] .. ',' .. accepted .. ']')
return accepted
"""


class Write(NamedTuple):
    token: int
    accepted: bool


class Store:
    def __init__(self, url):
        self.client = redis.Redis.from_url(url)

    def write(self, keys, token, writer):
        """Say whether the write was accepted."""
        return bool(self.client.eval(_WRITE, len(keys), *keys, token, writer))

    def outcome(self, writer):
        text = self.client.hget("writes", writer)
        return text and Write(*json.loads(text))

    def writes(self):
        """Return every write, by its writer."""
        found = self.client.hgetall("writes")
        return {writer.decode(): Write(*json.loads(text)) for writer, text in found.items()}
