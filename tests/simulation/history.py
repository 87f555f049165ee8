"""One history: the nodes, clients and faults that a seed stands for."""

import functools
import math
import random
from dataclasses import dataclass, replace

from celery_redlock._lease import target
from celery_redlock._node.settings import Settings
from celery_redlock._quorum.locking import Attempt, Grant, Locking
from celery_redlock._quorum.owner import Holder, new_owner
from celery_redlock._quorum.rules import RATE, SHARED
from celery_redlock._quorum.votes import Quorum

from .network import Transport, Weather
from .server import Server
from .timeline import Clock, Timeline

TTL, PERIOD = 10.0, 4.0
_EPOCH = 1_800_000_000
_LABEL = Holder.label(host="simulated")
_WEATHERS = [
    Weather(loss=0.02, delay=0.05, breakage=0.02, pause=0.01),
    Weather(loss=0.08, delay=0.05, breakage=0.05, pause=0.02),
    Weather(loss=0.03, delay=0.30, breakage=0.15, pause=0.02),
    Weather(loss=0.05, delay=0.10, breakage=0.05, pause=0.12),
]


class _Settings(Settings):
    #: The holder's time to stop is a second margin, which would hide a lack of the first.
    grace = 0.0


@functools.cache
def _settings(nodes, restart_guard):
    # Never dialled.
    urls = [f"redis://node{index}.invalid" for index in range(nodes)]
    return _Settings.parse(urls, TTL, restart_guard=restart_guard)


@dataclass(eq=False)
class Holding:
    """A lease, as renewal needs it and as the checks see it."""

    client: str
    clock: Clock
    attempt: Attempt
    valid_until: float
    #: In true time, as are the other moments.
    start: float
    released_at: float = math.inf
    live: bool = True
    finished: bool = False
    renewals: int = 0
    token: int | None = None
    fenced_from: float = 0.0
    fenced_until: float = 0.0
    #: The slowest node's clock, in µs, when the token was asked for.
    floor: int = 0

    @property
    def end(self):
        """The holder may act until then, even while it is paused or cut off."""
        return min(self.released_at, self.clock.when(self.valid_until))

    def __str__(self):
        return f"{self.client} from {self.start:.4f} to {self.end:.4f}"


class History:
    """Runs when it is made. `nodes` and `skew` overrule what the seed would choose."""

    def __init__(self, seed, *, nodes=None, skew=None, restart_guard=True, trace=None):
        self.seed, self.holdings = seed, []
        self._dice = dice = random.Random(seed)
        self._timeline = timeline = Timeline(trace)
        size, spread = dice.choice([1, 3, 3, 5]), dice.choice([0, 0.01, TTL / 2, 3600])
        #: How far apart the nodes' clocks are set at first, at most.
        self.skew = spread if skew is None else skew
        self._settings = _settings(nodes or size, restart_guard)
        self.servers = [
            Server(f"node{index}", timeline, self._clock(_EPOCH + dice.random() * self.skew))
            for index in range(nodes or size)
        ]
        self._weather = dice.choice(_WEATHERS)
        self._limits = dice.choice([[1], [1], [1], [2], [1, 2, 3], [1, 2, SHARED, SHARED]])
        self.transports = []
        clients = [self._client(f"client{index}") for index in range(dice.choice([2, 3]))]
        self.keys = [clients[0].quorum.key("lock", name) for name in dice.choice(["a", "a", "abc"])]
        for client in clients + clients[: min(max(self._limits), 3) - 1]:
            timeline.spawn(dice.random() * 0.004, self._work, client)
        #: The rate's count, and its starts in true time.
        self.rate, self.starts = dice.choice([0, 0, 1, 3]), []
        for client in clients if self.rate else ():
            timeline.spawn(dice.random() * 0.004, self._start_often, client)
        for _ in range(dice.randrange(4)):
            timeline.after(dice.random() * 2 * TTL, self._fault)
        timeline.run()
        #: What a newcomer met once all was quiet, and what the nodes kept after its sweep.
        self.aftermath = self.leftovers = None
        if dice.random() < 0.2:
            timeline.spawn(1.1 * TTL, self._visit)
            timeline.run()

    def _clock(self, origin):
        # The extremes are where a margin fails.
        drift = self._dice.choice([0, 1, self._dice.random()]) * 0.01
        return Clock(self._timeline, origin, 1 + drift)

    def _client(self, name):
        clock = self._clock(self._dice.random() * 1e5)
        transport = Transport(
            name, self._settings, self.servers, self._timeline, clock, self._dice, self._weather
        )
        self.transports.append(transport)
        return _Client(transport)

    def _work(self, client):
        """Be one thread of a client."""
        dice, wins, slots = self._dice, 0, None
        for _ in range(5):
            if slots is None:
                keys = tuple(dice.sample(self.keys, min(dice.choice([1, 2]), len(self.keys))))
                limits, slots = (dice.choice(self._limits),) * len(keys), (0,) * len(keys)
            attempt = Attempt(new_owner(_LABEL), keys, limits, slots, client.clock.read())
            outcome = client.run(client.locking.acquire(attempt))
            if isinstance(outcome, Grant):
                self._hold(client, replace(attempt, slots=outcome.slots), outcome.valid_until)
                wins, slots = wins + 1, None
                if wins == 2:
                    return
            elif (slots := outcome.retry_slots) is not None:
                self._timeline.sleep(dice.random() * 0.01)
            else:
                self._timeline.sleep(self._patience(outcome))

    def _start_often(self, client):
        """Be a thread that wants all it can get of a rate."""
        dice, timeline, slots = self._dice, self._timeline, (0,)
        rule = target.rate_rule("rate:api@1", self.rate, PERIOD)
        wanted = target.Target(client.quorum.root, [rule])
        for _ in range(10):
            owner, began = new_owner(_LABEL), client.clock.read()
            attempt = Attempt(owner, wanted.keys, wanted.limits, slots, began, b"", wanted.terms)
            outcome, slots = client.run(client.locking.acquire(attempt)), (0,)
            if isinstance(outcome, Grant):
                timeline.sleep(outcome.delay)
                if dice.random() < 0.1 or client.clock.read() >= outcome.valid_until:
                    client.wait(client.locking.release(attempt))
                    continue
                self.starts.append(timeline.now)
                timeline.note(client.name, "starts as number", outcome.slots)
                client.wait(client.locking.start(attempt.part(RATE, outcome.slots)))
            elif outcome.retry_slots:
                slots = outcome.retry_slots
            else:  # often at the very moment that a margin has to cover
                opens = self.starts[-self.rate :][0] + PERIOD - timeline.now if self.starts else 0
                timeline.sleep(max(opens + dice.uniform(-0.02, 0.02) * PERIOD, dice.random() * 0.1))

    def _patience(self, refusal):
        """Choose when to try again: often at the very moment that a margin has to cover."""
        dice, moment = self._dice, self._timeline.now
        ends = [holding.end for holding in self.holdings if holding.end > moment]
        if refusal.guarded_for and dice.random() < 0.7:
            return refusal.guarded_for
        if ends and dice.random() < 0.6:
            return max(min(ends) - moment + dice.uniform(-0.007, 0.013) * TTL, 0.001)
        return dice.random() ** 2 * TTL

    def _hold(self, client, attempt, valid_until):
        dice, timeline = self._dice, self._timeline
        holding = Holding(client.name, client.clock, attempt, valid_until, timeline.now)
        self.holdings.append(holding)
        timeline.note(client.name, "holds", attempt.keys, "in slots", attempt.slots)
        client.leases.append(holding)
        if not client.renewing:
            client.renewing = True
            timeline.spawn(dice.random() ** 2 * TTL, self._renew, client)
        if dice.random() < 0.2:  # a bare majority is most at risk while its lease is young
            timeline.after(dice.random() ** 3 * TTL, self._fault)
        length = dice.choice([0.001, 0.3, 1.5]) * TTL * dice.random()
        timeline.sleep(length / 2)
        if max(attempt.limits) == 1 and timeline.now < holding.end:
            self._fence(client, holding)
        timeline.sleep(length / 2)
        client.leases.remove(holding)
        if dice.random() < 0.25:
            timeline.note(client.name, "runs on unrenewed until", f"{holding.end:.4f}")
            timeline.sleep(max(holding.end - timeline.now, 0))
            return
        timeline.note(client.name, "releases", attempt.keys)
        holding.live, holding.released_at = False, timeline.now
        client.wait(client.locking.release(attempt, awaited=dice.random() < 0.5))

    def _fence(self, client, holding):
        timeline = self._timeline
        holding.fenced_from = timeline.now
        holding.floor = min(server.micros() for server in self.servers)
        token = client.run(client.locking.fence(holding.attempt))
        if timeline.now < holding.end:  # as `Lease.token` checks
            holding.token, holding.fenced_until = token, timeline.now
            timeline.note(client.name, "has token", token)

    def _renew(self, client):
        """Be a client's watchdog, which races its releases and is often late."""
        timeline = self._timeline
        while leases := [lease for lease in client.leases if timeline.now < lease.end]:
            before = [lease.valid_until for lease in leases]
            client.run(client.locking.renew(leases))
            for lease, old in zip(leases, before, strict=True):
                lease.renewals += lease.valid_until > old
                timeline.note("after a renewal:", lease)
            timeline.sleep(self._dice.uniform(0.1, 1) * TTL)
        client.renewing = False

    def _fault(self):
        dice, timeline = self._dice, self._timeline
        kind, server = dice.random(), dice.choice(self.servers)
        if kind < 0.45:
            server.restart(dice.random() ** 4 * TTL)
        elif kind < 0.5:
            server.save()
            timeline.after(dice.random() * TTL, server.restart, 0.01)
        elif kind < 0.75:
            for each in self.servers if dice.random() < 0.5 else [server]:
                each.evict()
        else:
            transport, until = (
                dice.choice(self.transports),
                timeline.now + dice.random() * 1.5 * TTL,
            )
            for route in dice.sample(transport.routes, dice.randint(1, len(self.servers))):
                route.cut_until = until
                timeline.note(transport.name, "loses", route.server.name, f"until {until:.4f}")

    def _visit(self):
        """Come to nodes that have been left alone for a TTL."""
        # Uptime is in whole seconds, and a node that is down has not begun its guard.
        self._timeline.sleep(max(max(s.up_at for s in self.servers) - self._timeline.now + TTL, 0))
        self._timeline.sleep(3)
        self._weather = Weather()
        client, count = self._client("newcomer"), len(self.keys)
        client.run(client.locking.sweep(1.0))
        self._timeline.sleep(0.01)
        names = [name for server in self.servers for name in server.names()]
        self.leftovers = [name for name in names if any(key in name for key in self.keys)]
        # A node that restarted from a snapshot begins its guard when it is first greeted.
        for _ in range(2):
            keys, began = tuple(self.keys), client.clock.read()
            attempt = Attempt(new_owner(_LABEL), keys, (1,) * count, (0,) * count, began)
            self.aftermath = client.run(client.locking.acquire(attempt))
            if isinstance(self.aftermath, Grant):
                return
            self._timeline.sleep(self.aftermath.guarded_for + 0.01)


class _Client:
    """A process."""

    def __init__(self, transport):
        self.name, self.clock, self.quorum = (
            transport.name,
            transport.clock,
            Quorum(transport.settings),
        )
        self.run, self.wait = transport.run, transport.wait
        self.locking = Locking(self.quorum, now=transport.clock.read)
        self.leases, self.renewing = [], False
