"""The brokers, as the driver sees them. Both keep their messages through a crash."""

import itertools
import os
import re
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

import psutil
from amqp import NotFound
from kombu import Connection
from kombu.exceptions import OperationalError
from kombu.utils.json import loads
from redis import ConnectionError as RedisConnectionError

from celery_redlock.testing import RedisServer

from ..support.processes import rabbitmq
from .app import HEARTBEAT, QUEUES, VISIBILITY_TIMEOUT
from .transport import OWED, Transport

_TAG = re.compile(rb'"delivery_tag": "([^"]+)"')


class Redis:
    #: For how long a message that is gone may be waited for, beyond the usual seconds.
    doubt = 0.0

    def __init__(self, stack):
        # A killed process loses nothing that it has written, so no fsync is needed.
        self._server = stack.enter_context(RedisServer("appendonly yes", "appendfsync no"))
        self.url, self._client = self._server.url, self._server.client
        self.kill, self.start = self._server.kill, self._server.start
        with self._open() as channel:
            steps = channel.priority_steps
            self._lists = [channel._q_for_pri(queue.name, n) for queue in QUEUES for n in steps]
        #: The task ids of the messages that kombu had dropped, and that were put back.
        self.dropped, self._suspects = [], set()

    def queued(self):
        """Count the messages that no worker has taken."""
        return sum(map(self._client.llen, self._lists))

    def is_drained(self):
        return not (any(self._state()) or self._client.keys("redlock:*:messages"))

    def leftovers(self):
        return [key.decode() for key in self._client.keys("redlock:*")]

    def tend(self):
        """Redeliver, which kombu's workers do only every 100 s. Call this twice a second."""
        with suppress(RedisConnectionError, OperationalError), self._open() as channel:
            overdue = time.time() - VISIBILITY_TIMEOUT
            for tag in self._client.zrangebyscore("unacked_index", 0, overdue):
                channel.qos.restore_by_tag(tag)
            owed, unacknowledged, *lists = self._state()
            queued = {_TAG.search(text)[1] for texts in lists for text in texts}
            missing = set(owed) - set(unacknowledged) - queued
            # Missing once, a message may be on its way to a worker that is alive.
            for tag in missing & self._suspects:
                if text := self._client.hget(OWED, tag):
                    self._put_back(channel, loads(text))
            self._suspects = missing - self._suspects

    def _put_back(self, channel, message):
        route = message["properties"]["delivery_info"]
        self.dropped.append(message["headers"]["id"])
        channel._do_restore_message(message, route["exchange"], route["routing_key"], self._client)

    @contextmanager
    def _open(self):
        with Connection(self.url, transport=Transport) as connection:
            channel = connection.ensure_connection(max_retries=0).channel()
            for queue in QUEUES:  # or kombu would take a topic for a direct exchange
                queue.exchange(channel).declare()
            yield channel

    def _state(self):
        pipe = self._client.pipeline().hkeys(OWED).hkeys("unacked")
        for key in self._lists:
            pipe.lrange(key, 0, -1)
        return pipe.execute()


class RabbitMQ:
    #: It keeps a message until that is acknowledged, so kombu has none to drop.
    dropped = ()
    #: It does not show what a killed worker has, so that is waited for.
    doubt = 4 * HEARTBEAT

    def __init__(self, stack):
        self.url = stack.enter_context(rabbitmq())
        (self._process,) = (
            child
            for child in psutil.Process().children()
            if any(word.endswith("rabbitmq-server") for word in child.cmdline())
        )
        self._command = self._process.cmdline()
        self._how = {"env": self._process.environ(), "cwd": self._process.cwd()}
        stack.callback(self.kill)

    def kill(self):
        # Left unreaped, its process id stays ours for whoever signals the group again.
        os.killpg(self._process.pid, signal.SIGKILL)

    def start(self):
        quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
        self._process = psutil.Popen(self._command, start_new_session=True, **self._how, **quiet)
        with Connection(self.url) as connection:
            connection.ensure_connection(timeout=90, interval_start=0.2, interval_step=0)

    def queued(self):
        """Count the messages that no worker has taken, in the backlogs too."""
        sides = (map(f"{queue.name}.redlock.{{}}".format, itertools.count()) for queue in QUEUES)
        return sum(map(self._count, [(queue.name for queue in QUEUES), *sides]))

    def is_drained(self):
        """It does not show the messages that workers have."""
        return not self.queued()

    def leftovers(self):
        return [] if self.is_drained() else ["messages in its queues"]

    def tend(self):
        pass

    def _count(self, queues):
        """Add up their lengths, as far as the first that does not exist."""
        total = 0
        with Connection(self.url) as connection, suppress(NotFound):
            channel = connection.channel()
            for queue in queues:
                total += channel.queue_declare(queue, passive=True).message_count
        return total


BROKERS = {"redis": Redis, "rabbitmq": RabbitMQ}
