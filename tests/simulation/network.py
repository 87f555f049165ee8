"""One process's fan-out, over a network that is worse than TCP: it keeps no order at all."""

import math
from typing import NamedTuple

from greenlet import getcurrent

from celery_redlock._base.errors import LockUnavailable
from celery_redlock._node.greeting import Greeter
from celery_redlock._node.request import Request
from celery_redlock._node.server import Server

from .server import parse

_DOWN, _LATE = LockUnavailable("connection refused"), LockUnavailable("no answer in time")


class Weather(NamedTuple):
    """The chance of each mishap, for each message."""

    loss: float = 0.0
    delay: float = 0.0
    repeat: float = 0.0
    #: That the process stops for a while, just before it sends or just after it has heard.
    pause: float = 0.0


class _Connection:
    """Greets each life of its server with the real greeting."""

    def __init__(self, server, address, settings):
        self.server = server
        #: In true time.
        self.cut_until, self._heard_at = 0.0, -math.inf
        self._address, self._ttl = address, settings.ttl
        self._greeter, self._life = Greeter(address, settings), None

    def execute(self, command, moment):
        if self._life != self.server.life:
            self._life = self.server.life
            process = Server(self._address.endpoints[0], self.server.info())
            # The greeter compares this with the host's clock, which must decide nothing here.
            heard_at = math.inf if moment - self._heard_at < self._ttl else -math.inf
            self._greeter.greet(self, process, heard_at)
        self._heard_at = moment
        return self.server.execute(command)

    def send_packed_command(self, packed):
        self._response = self.server.execute(parse(b"".join(packed)))

    def read_response(self):
        return self._response


class Fanout:
    """Stands in for the library's `Fanout`."""

    def __init__(self, name, settings, servers, timeline, clock, dice, weather):
        self.name, self.settings, self.clock, self.weather = name, settings, clock, weather
        self.connections = [
            _Connection(server, address, settings)
            for server, address in zip(servers, settings.nodes, strict=True)
        ]
        self._timeline, self._chance = timeline, dice.random

    def ask(self, command, settled=None, owed_since=math.inf, timeout=math.inf):
        return self.wait(self.start(command, settled, owed_since), timeout)

    def tell(self, command, owed_since=math.inf):
        self._send(command, None)

    def start(self, command, settled=None, owed_since=math.inf):
        request = Request(command, len(self.connections), self.clock.read(), settled, owed_since)
        self._maybe_pause()
        self._send(command, request)
        return request

    def wait(self, request, timeout=math.inf):
        if not request.done:
            request.wake = getcurrent().switch
            self._timeline.after(min(timeout, self.settings.timeout), self._expire, request)
            self._timeline.suspend()
        self._maybe_pause()
        return request

    def _maybe_pause(self):
        if self._chance() < self.weather.pause:
            length = self._chance() * 1.5 * self.settings.ttl
            self._timeline.note(self.name, f"pauses for {length:.4f}")
            self._timeline.sleep(length)

    def _send(self, packed, request):
        command = parse(packed)
        for index in range(len(self.connections)):
            self._carry(index, self._arrive, index, command, request, packed)
            if self._chance() < self.weather.repeat:
                again = self._long_time()
                self._timeline.after(again, self._arrive, index, command, request, packed)

    def _carry(self, index, action, *args):
        luck, weather, timeline = self._chance(), self.weather, self._timeline
        if luck >= weather.loss and timeline.now >= self.connections[index].cut_until:
            slow = luck < weather.loss + weather.delay
            delay = self._long_time() if slow else 0.0001 + self._chance() * 0.002
            timeline.after(delay, action, *args)

    def _long_time(self):
        """Up to two TTLs, though mostly within the timeout."""
        return 0.0001 + self._chance() ** 4 * 2 * self.settings.ttl

    def _arrive(self, index, command, request, packed):
        connection, timeline = self.connections[index], self._timeline
        up = timeline.now >= connection.server.up_at
        reply = connection.execute(command, timeline.now) if up else _DOWN
        if timeline.trace:
            words = b" ".join(packed.split(b"\r\n")[4::2]).decode()
            timeline.note(self.name, "to", connection.server.name, words, "->", repr(reply))
        if request is not None and not request.done:
            self._carry(index, request.answer, index, reply)

    def _expire(self, request):
        if not request.done:
            for index in range(len(self.connections)):
                request.answer(index, _LATE)
