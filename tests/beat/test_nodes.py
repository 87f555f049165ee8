"""What beats do when the nodes, the broker or their company misbehave, and what they store."""

import logging
from datetime import timedelta

import pytest
from celery import beat

from celery_redlock import ConfigurationError
from celery_redlock._quorum.ticks import Reservation, Ticks
from celery_redlock.beat import Scheduler

from ..support.waiting import until
from .stage import every

GUARDED = {"redlock_restart_guard": 0.3}
ALLOWS = Reservation.allows  # before the stage replaces it
SILENT = "Beat sends nothing"


def await_quorum(stage):
    """Let the beats work, with the clock stopped, until all of them can vote."""

    def voting():
        stage.run(0)
        return all(beat._voting_since is not None for beat in stage.beats)

    until(voting)


def test_a_minority_of_nodes_may_be_down(fragile):
    for _ in range(2):
        fragile.beat({"e": every(10)})
    fragile.run(15, step=5)
    fragile.nodes[0].kill()
    fragile.run(25, step=5)
    assert fragile.times() == [10, 20, 30, 40]


def test_without_a_quorum_beat_says_so_once_then_sends_each_overdue_entry_once(fragile, caplog):
    entries = {"e": every(1), "f": every(4, task="f"), "g": every(1000, task="g")}
    for _ in range(2):
        fragile.beat(entries, **GUARDED)
    await_quorum(fragile)
    fragile.run(2, step=1)
    caplog.clear()
    for node in fragile.nodes[:2]:
        node.kill()
    fragile.run(20, step=1)
    assert (fragile.times(), fragile.times("f")) == ([1, 2], [])

    for node in fragile.nodes[:2]:
        node.start()
    await_quorum(fragile)
    fragile.run(0)
    fragile.run(2, step=1)
    assert (fragile.times(), fragile.times("f")) == ([1, 2, 22, 23, 24], [22, 24])
    assert fragile.times("g") == []
    assert caplog.text.count(SILENT) == len(fragile.beats)
    assert max(record.levelno for record in caplog.records) == logging.WARNING


def wipe_under_a_slow_clock(stage, wipe, newcomer):
    """Wipe the nodes after one beat has sent a tick that the other has yet to see."""
    entries = {f"e{n}": every(10) for n in range(20)}
    punctual = stage.beat(entries, **GUARDED)
    await_quorum(stage)
    stage.run(0)
    stage.beat(entries, skew=-3, **GUARDED)
    stage.run(10)
    for node in stage.nodes:
        wipe(node)
    stage.run(1)
    if newcomer:
        stage.beat(entries, **GUARDED)
    await_quorum(stage)
    stage.run(0)
    stage.kill(punctual)
    stage.run(12, step=1)
    return stage.times()


@pytest.mark.parametrize(
    "wipe", [lambda n: n.client.flushall(), lambda n: n.restart()], ids=["flush", "restart"]
)
@pytest.mark.parametrize(("newcomer", "second"), [(False, 23), (True, 20)])
def test_wiped_nodes_cause_no_burst_and_no_gap(fragile, wipe, newcomer, second):
    assert wipe_under_a_slow_clock(fragile, wipe, newcomer) == [10] * 20 + [second] * 20


@pytest.mark.parametrize(("newcomer", "later"), [(False, [13, 23]), (True, [21])])
def test_without_the_refill_a_tick_is_repeated_or_postponed(fragile, monkeypatch, newcomer, later):
    monkeypatch.setattr(Ticks, "_refill", lambda *_: ())
    times = wipe_under_a_slow_clock(fragile, lambda node: node.client.flushall(), newcomer)
    assert times == sorted([10, *later] * 20)


def test_nodes_wiped_while_no_beat_runs_cause_no_burst(fragile):
    fragile.kill(fragile.beat({"e": every(10)}))
    fragile.run(100)
    for node in fragile.nodes:
        node.restart()
    fragile.beat({"e": every(10)})
    await_quorum(fragile)
    fragile.run(0)
    fragile.run(20, step=5)
    assert fragile.times() == [110, 120]


def test_a_split_vote_sends_nothing_and_loses_nothing(stage):
    stage.beat({"e": every(10)})
    (key,) = stage.nodes[0].client.keys(f"{stage.name}:*:beat:*")
    last = stage.nodes[0].client.get(key).split()[0]
    for node, rival in zip(stage.nodes, (b"one", b"two"), strict=False):
        node.client.set(key, b"%b 99999999999999 %b" % (last, rival), keepttl=True)
    stage.run(11, step=1)
    assert stage.times() == []
    assert stage.nodes[2].client.get(key) == last + b" 0 "

    stage.nodes[0].client.set(key, last + b" 0 ", keepttl=True)
    stage.run(9, step=1)
    assert stage.times() == [12, 20]


@pytest.mark.parametrize("guarded", [True, False], ids=["guarded", "guard-removed"])
def test_a_beat_that_thaws_sends_no_stale_tick(stage, monkeypatch, guarded):
    class Freezing(Scheduler):
        def is_due(self, entry):
            """Stall, with the entry reserved, until the other beat has sent it."""
            until(lambda: stage.run(0.01) or stage.sent())
            return super().is_due(entry)

    if guarded:
        monkeypatch.setattr(Reservation, "allows", ALLOWS)
    frozen = stage.beat({"e": every(10)}, kind=Freezing)
    frozen._ticks.reserves_for = 0.2
    stage.beats.remove(frozen)
    stage.beat({"e": every(10)})
    stage.time += timedelta(seconds=10)
    stage.turn(frozen)
    frozen.close()

    ids = [message.id for message in stage.sent()]
    assert ids == ids[:1] * (1 if guarded else 2)


def test_ticks_that_a_dead_beat_held_up_are_each_sent_but_an_outages_are_merged(stage):
    stage.kill(stage.beat({"e": every(1)}))
    (key,) = stage.nodes[0].client.keys(f"{stage.name}:*:beat:*")
    free = stage.nodes[0].client.get(key)
    stage.run(100)
    for node in stage.nodes:
        node.client.set(key, free.split()[0] + b" 99999999999999 dead", keepttl=True)
    stage.beat({"e": every(1)})
    stage.run(2, step=1)
    for node in stage.nodes:
        node.client.set(key, free, keepttl=True)
    stage.run(0.5)
    assert stage.times() == [102.5] * 3  # those of 100, 101 and 102

    stage.run(1000)  # as after the host's suspension
    assert stage.times()[3:] == [1102.5]


def test_a_death_in_mid_batch_leaves_only_one_tick_in_doubt(stage):
    class Dying(Scheduler):
        def apply_entry(self, entry, producer=None):
            super().apply_entry(entry, producer)
            if entry.name == "e5":
                self._ticks.record = lambda *_: None  # the dead do not clean up
                raise SystemExit

    entries = {f"e{n}": every(10) for n in range(10)}
    dying = stage.beat(entries, kind=Dying)
    stage.beat(entries)
    stage.time += timedelta(seconds=10)
    with pytest.raises(SystemExit):
        stage.turn(dying)
    stage.kill(dying)

    until(lambda: stage.run(0.001) or len(stage.sent()) > 10)
    stage.run(1)
    assert (len(stage.sent()), len({message.id for message in stage.sent()})) == (11, 10)


def test_a_failed_publish_is_tried_again_and_then_sent_once(stage, caplog):
    down = True

    def argument():
        if down:
            raise ConnectionError

    entry = every(10, args=[beat.BeatLazyFunc(argument)])
    stage.beat({"e": entry, "f": every(10, task="f")})
    stage.run(40, step=1)
    assert caplog.text.count("Message Error") == 5  # after 1, 2, 4 and 8 s
    down = False
    stage.run(10, step=1)
    assert stage.times() == [41, 50]
    assert stage.times("f") == [10, 20, 30, 40, 50]


@pytest.mark.parametrize(
    ("one", "other"),
    [
        ({"main": "shop"}, {"main": "blog"}),
        ({"main": None}, {"main": None, "task_default_queue": "blog"}),
        ({}, {"broker_transport_options": {"global_keyprefix": "blog"}}),
        ({}, {"database": 5}),
        ({"main": None}, {"main": None, "task": "blog.job"}),
    ],
    ids=["main", "queue", "keyprefix", "database", "task"],
)
def test_two_apps_on_one_prefix_do_not_suppress_each_other(stage, one, other):
    beats = []
    for conf in map(dict, (one, other)):
        url, task = f"{stage.broker.url}/{conf.pop('database', 0)}", conf.pop("task", "job")
        beats.append(stage.beat({"e": every(10, task=task)}, broker_url=url, **conf))
    stage.run(30, step=5)
    assert [beat.schedule["e"].total_run_count for beat in beats] == [3, 3]


def test_beats_of_one_app_may_spell_the_broker_differently(stage):
    for url in (stage.broker.url, f"redis://localhost:{stage.broker.port}/0"):
        stage.beat({"e": every(10)}, broker_url=url)
    stage.run(20, step=5)
    assert stage.times() == [10, 20]


def test_the_stored_format(stage):
    stage.beat({"e": every(10)}, task_default_queue="celery", task_routes={"job": stage.name})
    stage.run(10)
    client = stage.nodes[0].client
    (key,) = set(client.keys(f"{stage.name}*")) - {f"{stage.name}:{{v1}}:state".encode()}
    assert key.decode() == f"{stage.name}:{{v1}}:beat:2dd1cb8a822a:e"
    assert client.get(key) == b"1906718380000000 0 "
    assert 6 * 86_400 < client.ttl(key) <= 7 * 86_400
    assert stage.sent()[0].id == "95ca40de-1211-5a0a-b1ff-e55447515470"


def test_a_thousand_due_entries_take_a_few_round_trips(stage, monkeypatch):
    beat = stage.beat({f"e{n}": every(10) for n in range(1000)})
    transport, requests = beat._ticks._quorum.transport(), []
    wait = transport.wait
    monkeypatch.setattr(transport, "wait", lambda step: requests.append(step) or wait(step))
    monkeypatch.setattr(beat._ticks, "reserves_for", 60)  # however slow the machine
    stage.run(10)
    assert len({message.id for message in stage.sent()}) == len(stage.sent()) == 1000
    assert sum(request.awaited for request in requests) == 2


def test_an_unfit_node_stops_beat_at_its_start(servers, stage):
    stage.nodes = servers(1, "maxmemory 100mb", "maxmemory-policy allkeys-lru")
    with pytest.raises(ConfigurationError, match="allkeys-lru"):
        stage.beat({"e": every(10)})
