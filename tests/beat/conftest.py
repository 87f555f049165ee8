import pytest
from freezegun import api, freeze_time

from celery_redlock._quorum.ticks import Reservation

from ..support.processes import Process
from .stage import START, Stage


@pytest.fixture
def clock(monkeypatch):
    # freezegun drops `fold`, and so cannot show the second pass of a repeated hour.
    convert = api.datetime_to_fakedatetime
    monkeypatch.setattr(api, "datetime_to_fakedatetime", lambda d: convert(d).replace(fold=d.fold))
    with freeze_time(START, ignore=["_pytest", "pytest_timeout"]) as clock:
        yield clock


@pytest.fixture
def stage(steady, clock, monkeypatch):
    # A reservation lapses by the real clock, so a stall would move a tick to the stage's next step.
    monkeypatch.setattr(Reservation, "allows", lambda self, key: key in self.won)
    stage = Stage(clock, steady[3], steady[:3])
    yield stage
    stage.kill(*stage.beats)


@pytest.fixture
def fragile(servers, stage):
    """The stage, on three nodes that the test may break."""
    stage.nodes = servers(3)
    return stage


@pytest.fixture
def start_beat(site, stack):
    """Start a `celery beat` process for the site's app."""
    started = []

    def start_beat(scheduler="celery_redlock.beat:Scheduler"):
        beat = Process(site.folder, f"beat{len(started)}")
        started.append(beat)
        stack.callback(beat.teardown)
        beat.start("beat", "-l", "info", "-S", scheduler, "-s", beat.name)
        return beat

    return start_beat
