"""Backlogs in a Redis broker: the index and the messages lie beside the queues."""

import json
import os
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import redis

from ..._node.script import Argument, Script
from ..context import Context
from .base import Backlog, Store, Taken
from .entry import Entry
from .stored import Stored


class RedisStore(Store):
    """Uses the connections that kombu makes, and so all of the broker's settings."""

    shows_unacknowledged = True

    def __init__(self, context: Context, connection: Any) -> None:
        super().__init__(context, connection)
        channel = connection.default_channel
        # Not kombu's client, which puts its prefix before only some keys of some commands.
        self._client = redis.Redis(connection_pool=channel.pool)
        self._client.response_callbacks.clear()
        prefix = os.fsencode(channel.global_keyprefix)
        self.stem = prefix + b"redlock:{v1}:backlog:"
        self._channel, self._unacknowledged = channel, prefix + channel.unacked_key.encode()
        self.identity = f"{channel.pool.connection_kwargs.get('db')} {prefix!r}"

    def backlog(self, queue: str) -> Backlog:
        """Return a queue's backlog."""
        return _RedisBacklog(self, queue)

    def unacknowledged(self, nonce: str) -> str | None:
        """Name the message of a place with this nonce, if some worker has fetched it."""
        # Quoted, as the message of the place after it has the nonce too.
        wanted = f'\\"{nonce}\\"'.encode()
        cursor = None
        while cursor != b"0":
            cursor, page = self.command("HSCAN", self._unacknowledged, cursor or 0, "COUNT", 500)
            for tag, message in zip(page[::2], page[1::2], strict=True):
                if wanted in message:
                    return str(tag.decode())
        return None

    def restore(self, tag: str) -> None:
        """Put a message back in its queue, as kombu does after the visibility timeout."""
        # kombu routes it anew, and takes an exchange that this connection has not declared for a
        # direct one. A message that then matches no queue would be dropped.
        for queue in self.context.app.amqp.queues.values():
            for exchange in filter(None, (queue.exchange, *(b.exchange for b in queue.bindings))):
                exchange(self._channel).declare()
        if kept := self.command("HGET", self._unacknowledged, tag):
            _, exchange, routing_key = json.loads(kept)
            if not exchange or self._is_bound(exchange, routing_key):
                self._channel.qos.restore_by_tag(tag)

    def _is_bound(self, exchange: str, routing_key: str) -> bool:
        table = self._channel.get_table(exchange)
        return bool(self._channel.typeof(exchange).lookup(table, exchange, routing_key, None))

    def run(
        self, script: Script, keys: Sequence[bytes], calls: Sequence[Sequence[Argument]]
    ) -> list[Any]:
        """Run a script on the index."""
        if len(calls) == 1:  # a pipeline costs more than a command
            with suppress(redis.exceptions.NoScriptError):
                return [self.command("EVALSHA", script.sha, len(keys), *keys, *calls[0])]
        pipeline = self._client.pipeline(transaction=False)
        for index, args in enumerate(calls):
            start = ("EVALSHA", script.sha) if index else ("EVAL", script.source)
            pipeline.execute_command(*start, len(keys), *keys, *args)
        return pipeline.execute()

    def command(self, *words: Argument) -> Any:
        """Send a command to the index."""
        return self._client.execute_command(*words)


class _RedisBacklog(Backlog):
    def put(self, waiters: Sequence[tuple[Entry, Stored]]) -> None:
        self._add((entry, "", stored.dumps()) for entry, stored in waiters)

    def rank(self, priority: int) -> int:
        return priority

    def _fetch(self, id_: str, entry: Entry, data: bytes, *, due: bool) -> Taken:  # noqa: ARG002
        return Taken(id_, entry, Stored.loads(data))
