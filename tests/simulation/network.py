"""One process's transport: the library's `Nodes`, `Node` and `Link`, with events for its threads.

A link keeps order, as TCP does. But it may stall, break or go silent, and what an old link has
under way may arrive after all that its successor sends.
"""

import math
from collections import defaultdict
from typing import NamedTuple

import hiredis
from greenlet import getcurrent

from celery_redlock._base.errors import LockUnavailable
from celery_redlock._node.greeting import Greeter
from celery_redlock._node.link import Link
from celery_redlock._node.node import Proof
from celery_redlock._node.nodes import TICK, Nodes
from celery_redlock._node.script import pack
from celery_redlock._node.server import Server

from .server import parse

_RESET = object()
_REDIAL = 0.26


class Weather(NamedTuple):
    """The chance of each mishap, for each packet."""

    #: That the link goes silent for good.
    loss: float = 0.0
    delay: float = 0.0
    #: That the link is reset, or that an interrupt lands in a read and loses the replies.
    breakage: float = 0.0
    #: That the caller stops for a while, just before it sends or just after it has heard.
    pause: float = 0.0


class Interrupt(BaseException):
    """What a signal handler raises."""


class Route:
    """The way to one server, and the connection on which the real `Greeter` greets it."""

    def __init__(self, server, node, settings):
        self.server, self.node, self.greeter = server, node, Greeter(node.address, settings)
        #: In true time.
        self.cut_until, self.dialling = 0.0, False
        #: By command, all that the server has answered to it.
        self.said = defaultdict(list)

    def send_packed_command(self, packed):
        self._response = self.server.execute(parse(b"".join(packed)))

    def read_response(self):
        return self._response


class SimulatedLink(Link):
    def __init__(self, transport, route):
        self._transport, self._route, self._life = transport, route, route.server.life
        self._timeline, self._arrived = transport.timeline, []
        #: For each direction, when the last packet arrives. Infinite once it is silent.
        self._last = {self._serve: 0.0, self._hear: 0.0}
        super().__init__(None)

    def _attach(self):
        return id(self)

    def _write(self, data):
        reader = hiredis.Reader()
        reader.feed(bytes(data))
        self._carry(self._serve, [pack(tuple(words)) for words in iter(reader.gets, False)])
        return len(data)

    def _read(self):
        replies, self._arrived = self._arrived, []
        if not replies:
            raise BlockingIOError
        if _RESET in replies:
            raise ConnectionResetError("reset")
        if self._transport.is_interrupted():
            raise Interrupt
        return replies

    def _carry(self, end, packet):
        transport, moment = self._transport, self._timeline.now
        luck, weather = transport.chance(), transport.weather
        if luck < weather.loss or moment < self._route.cut_until:
            self._last[end] = math.inf
        slow = luck < weather.loss + weather.delay
        arrival = moment + (transport.long_time() if slow else transport.short_time())
        self._last[end] = arrival = max(arrival, self._last[end] + 1e-6)
        if arrival < math.inf:
            self._timeline.after(arrival - moment, end, packet)

    def _serve(self, commands):
        route, transport = self._route, self._transport
        if self._life != route.server.life:
            return self._carry(self._hear, [_RESET])
        replies = [route.server.execute(parse(command)) for command in commands]
        for command, reply in zip(commands, replies, strict=True):
            route.said[command].append(reply)
            if self._timeline.trace:
                words = b" ".join(command.split(b"\r\n")[4::2]).decode()
                self._timeline.note(transport.name, "to", route.server.name, words, "->", reply)
        broken = transport.chance() < transport.weather.breakage / 2
        return self._carry(self._hear, [_RESET] if broken else replies)

    def _hear(self, replies):
        self._arrived += replies
        if self._route.node.link is self:
            self._transport.receive(self._route.node)


class Transport:
    def __init__(self, name, settings, servers, timeline, clock, dice, weather):
        self.name, self.settings, self.clock, self.weather = name, settings, clock, weather
        self.timeline, self.chance = timeline, dice.random
        self._nodes = Nodes(settings, clock.read)
        self.routes = [
            Route(*each, settings) for each in zip(servers, self._nodes.all, strict=True)
        ]
        #: The breaches of the transport's own rules.
        self.faults, self._reading = [], False

    def run(self, operation):
        try:
            while True:
                self.wait(next(operation))
        except StopIteration as stop:
            return stop.value

    def wait(self, request):
        timeline, timeout = self.timeline, self.settings.timeout
        self._maybe_pause()
        self._nodes.send([request])
        self._step()
        timeline.after(timeout + TICK, self._step)
        if not request.done:
            caller = getcurrent()
            request.wake = lambda: timeline.after(0, caller.switch)
            timeline.after(timeout + 3 * TICK, self._expect_done, request)
            timeline.suspend()
        for route, reply in zip(
            self.routes, request.replies if request.awaited else (), strict=False
        ):
            if not (reply is None or isinstance(reply, Exception)):
                if reply not in route.said[request.command]:
                    self.faults.append(f"{self.name} got another request's reply {reply!r}")
        self._maybe_pause()

    def receive(self, node):
        self._reading = True
        try:
            node.receive()
        except Interrupt:
            self.timeline.note(self.name, "is interrupted in a read")
        self._reading = False
        if node.link.failure:
            self._step()

    def is_interrupted(self):
        return self._reading and self.chance() < self.weather.breakage / 2

    def short_time(self):
        return 0.0001 + self.chance() * 0.002

    def long_time(self):
        """Up to two TTLs, though mostly within the timeout."""
        return 0.0001 + self.chance() ** 4 * 2 * self.settings.ttl

    def _expect_done(self, request):
        self._step()
        if not request.done:
            self.faults.append(f"{self.name} waited past the timeout")
            self._nodes.give_up(request, "never")

    def _maybe_pause(self):
        if self.chance() < self.weather.pause:
            length = self.chance() * 1.5 * self.settings.ttl
            self.timeline.note(self.name, f"pauses for {length:.4f}")
            self.timeline.sleep(length)

    def _step(self):
        """Do what the I/O thread does."""
        self._nodes.check()
        for route in self.routes:
            if route.node.link is None and not route.dialling:
                route.dialling = True
                self.timeline.after(self.short_time(), self._dial, route)

    def _dial(self, route):
        node, server, moment = route.node, route.server, self.timeline.now
        if node.needs_link(self.clock.read()):
            if moment >= max(server.up_at, route.cut_until):
                process = Server(node.address.endpoints[0], server.info())
                route.greeter.greet(route, process, node.was_just_used)
                node.connected(SimulatedLink(self, route), Proof(math.inf, math.inf))
                route.dialling = False
                self.timeline.after(self.settings.timeout + TICK, self._step)
                return
            node.failed(LockUnavailable("connection refused"))
        self.timeline.after(_REDIAL, self._dial, route)
