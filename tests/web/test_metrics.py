from celery_redlock import LockUnavailable
from celery_redlock.inspect import PauseState, QueueState

from .states import holder, key, node


def test_the_gauges(staged, reader):
    staged.backlogs = (QueueState('a"\\', 1_234_567, 2.5), QueueState("idle", 0, 0))
    staged.states = [key("a", holder()), key("b", pause=PauseState("ann", 1, None))]
    down = node("down", reachable=False, voting=False, latency=None)
    staged.healths = (node("up", guarded_for=3), down)
    found = reader.metrics()
    assert found.pop("redlock_survey_age_seconds") >= 0
    assert found == {
        ("redlock_up", "nodes"): 1,
        ("redlock_up", "broker"): 1,
        ("redlock_backlog", 'a"\\'): 1_234_567,
        ("redlock_backlog", "idle"): 0,
        ("redlock_oldest_wait_seconds", 'a"\\'): 2.5,
        ("redlock_oldest_wait_seconds", "idle"): 0,
        "redlock_held_keys": 1,
        "redlock_paused_keys": 1,
        ("redlock_node_up", "up"): 1,
        ("redlock_node_up", "down"): 0,
        ("redlock_node_voting", "up"): 1,
        ("redlock_node_voting", "down"): 0,
        ("redlock_node_guard_seconds", "up"): 3,
        ("redlock_node_guard_seconds", "down"): 0,
        ("redlock_node_latency_seconds", "up"): 0.0002,
    }


def test_labels_are_bounded_and_the_sum_stays_right(staged, reader):
    staged.backlogs = tuple(QueueState(f"q{n}", 2, n) for n in range(500))
    found = reader.look().metrics()
    backlogs = [value for name, value in found.items() if name[0] == "redlock_backlog"]
    assert (len(backlogs), sum(backlogs)) == (101, 1000)
    assert found["redlock_oldest_wait_seconds", "(other)"] == 499


def test_what_is_unknown_is_absent_and_not_zero(staged, reader):
    staged.fails = dict.fromkeys(["keys", "queues"], LockUnavailable("away"))
    found = reader.look().metrics()
    assert found["redlock_up", "nodes"] == found["redlock_up", "broker"] == 0
    assert not found.keys() & {("redlock_backlog", "celery"), "redlock_held_keys"}
