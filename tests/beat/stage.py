"""Beats in the test's process, on real nodes and a real broker, under a clock that it moves."""

import json
import uuid
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

from celery import Celery

from celery_redlock.beat import Scheduler

from ..support.waiting import until

START = datetime(2030, 6, 3, 11, 59, 30, tzinfo=UTC)


def every(schedule, **more):
    return {"task": "job", "schedule": schedule, **more}


class Stage:
    def __init__(self, clock, broker, nodes):
        self.clock, self.broker, self.nodes = clock, broker, nodes
        self.name, self.beats, self._sent = uuid.uuid4().hex, [], []
        self.time = self.start = START

    def begin(self, moment):
        self.time = self.start = datetime.fromisoformat(moment)
        self.clock.move_to(self.time)

    def app(self, schedule, main="shop", **conf):
        app = Celery(main, set_as_current=False)
        app.conf.update(
            broker_url=self.broker.url,
            redlock_nodes=[node.url for node in self.nodes],
            redlock_prefix=self.name,
            redlock_restart_guard=False,
            redlock_ttl=6,
            task_default_queue=self.name,
            result_expires=None,
            beat_schedule=schedule,
        )
        app.conf.update(conf)
        return app

    def beat(self, schedule, skew=0, kind=Scheduler, **conf):
        """Start a beat whose clock is `skew` seconds ahead."""
        self.clock.move_to(self.time + timedelta(seconds=skew))
        beat = kind(self.app(schedule, **conf))
        beat.skew = timedelta(seconds=skew)
        self.beats.append(beat)
        self.turn(beat)
        return beat

    def kill(self, *beats):
        for beat in beats:
            self.beats.remove(beat)
            beat.close()

    def turn(self, beat):
        """Let a beat work until it would sleep, and note what reached the broker."""
        self.clock.move_to(self.time + beat.skew)
        until(beat.tick)
        beat._ticks._quorum.transport().drain()
        for text in self.broker.client.rpop(self.name, 10_000) or ():
            headers = json.loads(text)["headers"]
            at = (self.time - self.start).total_seconds()
            self._sent.append(SimpleNamespace(**headers, at=at, time=self.time, by=beat))

    def run(self, seconds, step=None):
        """Let time pass. At each step another beat is the first to look."""
        for _ in range(round(seconds / step) if step else 1):
            self.time += timedelta(seconds=step or seconds)
            self.beats = self.beats[1:] + self.beats[:1]
            for beat in self.beats:
                self.turn(beat)

    def sent(self, task="job"):
        return [message for message in self._sent if message.task == task]

    def times(self, task="job"):
        """List when messages were sent, in seconds since the start."""
        return [message.at for message in self.sent(task)]
