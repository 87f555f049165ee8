"""The verdict finds what it looks for, and excuses no more than the promises do."""

import pytest

from . import sequences, verdict
from .app import RATE, RETENTION, TTL
from .faults import Pause
from .journal import Body, Fault
from .load import Call
from .store import Write

NODES = {"n0", "n1", "n2"}


def body(run, start, end, **facts):
    usual = {"task": "settle", "id": run, "keys": ["k"], "limit": 1, "interruptible": True}
    usual |= {"host": run, "pid": 1, "asked_at": start, "last_held": end, "outcome": "done"}
    usual["released"] = True
    return Body(run=run, start=start, last_seen=end, **{**usual, **facts})


def count(findings):
    return len(list(findings))


def test_bodies_overlap_only_on_a_shared_key_beyond_its_limit():
    assert count(verdict.overlaps([body("a", 0, 1), body("b", 1, 2)], [])) == 0
    assert count(verdict.overlaps([body("a", 0, 2), body("b", 1, 3, keys=["j"])], [])) == 0
    assert count(verdict.overlaps([body("a", 0, 2), body("b", 1, 3, keys=["j", "k"])], [])) == 1
    assert count(verdict.overlaps([body(run, 0, 1, limit=2) for run in "abc"], [])) == 1


@pytest.mark.parametrize(
    ("pause", "last_held", "second_start", "found"),
    [
        (Pause("a", 0.1, 9), 0.1, 2, 0),  # frozen past its lease
        (Pause("a", 0.1, 9), 0.1, 0.5, 1),  # within its first TTL
        (Pause("a", 3, 9), 0.1, 2, 1),  # before the freeze
        (Pause("a", 0.1, 0.2), 5, 2, 1),  # it woke, and saw `held`
        (Pause("b", 0.1, 9), 0.1, 2, 1),  # another host was frozen
    ],
)
def test_a_frozen_host_excuses_only_what_follows_its_lease(pause, last_held, second_start, found):
    first = body("a", 0, 10 * TTL, last_held=last_held * TTL)
    second = body("c", second_start * TTL, second_start * TTL + 0.1)
    pauses = [Pause(pause.host, pause.start * TTL, pause.end * TTL)]

    assert count(verdict.overlaps([first, second], pauses)) == found
    assert verdict.count_stale_overlaps([first, second], pauses) == 1 - found


def test_tokens_must_rise_and_a_stale_write_must_be_refused():
    bodies = [body("a", 0, 1), body("b", 2, 3)]
    rising, level = ({"a": Write(5, True), "b": Write(token, True)} for token in (6, 5))

    assert count(verdict.token_faults(bodies, rising, [])) == 0
    assert count(verdict.token_faults(bodies, level, [])) == 1
    assert count(verdict.token_faults(bodies, rising, ["a"])) == 1


def test_a_call_is_lost_unless_it_finished_or_failed_with_lock_lost():
    calls = [Call("settle", ["k"], 0, "a", collapsed=False)]
    killed = [body("a", 1, 2, outcome=None)]

    assert count(verdict.lost_calls(calls, [body("a", 1, 2)], {})) == 0
    assert count(verdict.lost_calls(calls, killed, {"a": "LockLost"})) == 0
    assert count(verdict.lost_calls(calls, killed, {})) == 1
    assert count(verdict.lost_calls(calls, [], {"a": "DuplicateTask"})) == 1


def test_an_until_start_call_is_lost_in_a_run_that_had_started():
    calls = [Call("reindex", ["k"], sent_at, "a", collapsed=True) for sent_at in (0.5, 1.5)]
    assert count(verdict.lost_calls(calls, [body("a", 1, 2)], {})) == 1


def test_all_but_the_marker_and_expiring_schedules_is_left_over(servers):
    (server,) = servers(1)
    server.client.hset("r:state", mapping={"open": 1, "r:lock:a": "record"})
    server.client.set("r:beat:fine", 1, ex=1000)
    server.client.set("r:beat:for-ever", 1)
    server.client.set("r:done:a", 1, ex=1000)

    found = sorted(text.partition(",")[0] for text in verdict.leftovers(server.client, 10))
    assert found == ["r:beat:for-ever", "r:done:a", "record r:lock:a"]


@pytest.mark.parametrize(
    ("start", "faults", "kind"),
    [
        (2, [], "unexplained"),
        (2, [Fault("b", 0, 9), Fault("n0", 0, 9)], "unexplained"),
        (2, [Fault("a", 0.9, 1.5, "kill")], "died"),
        (2, [Fault("a", 0.9, 1.5, "kill the watchdog of")], "unexplained"),
        (2, [Fault("n0", 1.2, 1.3, "kill"), Fault("n1", 1.4, 1.5, "restart")], "wiped"),
        (2, [Fault("n0", 1.2, 1.3, "kill"), Fault("n1", 1.4, 1.5, "freeze")], "unexplained"),
        (2, [Fault("a", 0.9, 1.5, "cut off")], "cut off"),
        (2 + RETENTION, [], "late"),
    ],
)
def test_a_second_run_needs_a_reason(start, faults, kind):
    bodies = [body("a", 0, 1), body("b", start, start + 1, id="a")]
    assert list(verdict.second_runs(bodies, faults, NODES)) == [kind]


@pytest.mark.parametrize(("released", "kind"), [(False, "died"), (True, "unexplained")])
def test_a_later_kill_excuses_only_a_run_that_had_not_released(released, kind):
    bodies = [body("a", 0, 1, released=released), body("b", 4, 5, id="a")]
    assert list(verdict.second_runs(bodies, [Fault("a", 2, 3, "kill")], NODES)) == [kind]


@pytest.mark.parametrize(("host", "kind"), [("released", "wiped"), ("b", "unexplained")])
def test_a_missed_mark_excuses_only_version_0_1(host, kind):
    bodies = [body("a", 0, 1), body("b", 4, 5, id="a", host=host)]
    faults = [Fault("n0", 0, 2, "cut off"), Fault("n1", 2, 3, "kill")]
    assert list(verdict.second_runs(bodies, faults, NODES)) == [kind]


@pytest.mark.parametrize(
    ("urgency", "wiped", "gone", "kind"),
    [
        (1, ["n0", "n1"], [], "wiped"),
        (0, ["n0", "n1"], [], "unexplained"),
        (1, ["n0"], [], "unexplained"),
        (0, [], ["a"], "gone"),
        (0, [], ["b"], "unexplained"),
    ],
)
def test_overtaking_needs_a_reason(urgency, wiped, gone, kind):
    calls = [
        Call("event", ["k"], 0, "a", False, 1),
        Call("event", ["k"], 4, "b", False, 5, urgency),
    ]
    bodies, faults = [body("b", 6, 7), body("a", 8, 9)], [Fault(n, 2, 3, "kill") for n in wiped]
    assert list(sequences.order(calls, bodies, faults, NODES, gone)) == [kind]


@pytest.mark.parametrize(
    ("last", "asked_at", "fault", "judged", "found"),
    [
        (1.01, 0, Fault("n0", 0.5, 2, "freeze"), 1, 0),
        (0.99, 0, Fault("n0", 0.5, 2, "freeze"), 1, 1),
        (0.999, -0.01, Fault("a", 0.5, 2, "kill"), 1, 1),  # held up within the margin
        (0.99, -0.05, Fault("a", 0.5, 2, "kill"), 1, 0),
        (0.99, 0, Fault("n0", -1, 2, "kill"), 1, 1),  # a minority is down
        (0.99, 0, Fault("n0", 0.5, 2, "kill"), 0, 0),
    ],
)
def test_only_lost_data_or_a_held_up_process_excuses_a_rate(last, asked_at, fault, judged, found):
    bodies = [body("a", 0, 0, task="metered", asked_at=asked_at)]
    bodies += [body("b", last, last, task="metered")] * RATE
    counts, findings = sequences.rates(bodies, [fault], NODES)
    assert (counts["judged"], len(findings)) == (judged, found)
