import os
from types import SimpleNamespace

import pytest

from celery_redlock import DuplicateTask, LockLost, signals

from ..examples.pages import code_in
from ..support.waiting import until


@pytest.fixture
def heard(stack):
    """Return a function that lists the signals that a task has sent."""
    events = []

    def receive(signal, sender, **facts):
        events.append((sender.name, SimpleNamespace(name=signal.name, **facts)))

    for name in signals.__all__:
        getattr(signals, name).connect(receive)
        stack.callback(getattr(signals, name).disconnect, receive)
    return lambda task: [event for name, event in events if name == task.name]


def names(events):
    return [event.name.removeprefix("lock_") for event in events]


def test_a_run_is_acquired_and_released(shop, heard):
    task = shop.task("job", lambda: names(heard(task)))
    assert task.apply([7], task_id="one").get() == ["acquired"]

    assert names(heard(task)) == ["acquired", "released"]
    acquired, released = heard(task)
    assert (acquired.task_id, acquired.keys) == ("one", ("account:7",))
    assert (released.task_id, released.keys) == ("one", ("account:7",))
    assert released.held > 0
    assert released.lease is acquired.lease
    assert released.lease.keys == ("account:7",)


def test_a_waiter_names_the_holder(shop, heard):
    task = shop.task("job")
    with shop.rival(7, leaves=lambda: heard(task)):
        task.apply([7]).get()

    *waits, acquired, _ = heard(task)
    assert set(names(waits)) == {"waiting"}
    holder = waits[0].holder
    assert (holder.task, holder.task_id, holder.pid) == ("rival", "rival-id", os.getpid())
    assert acquired.waited > waits[-1].waited


def test_a_dropped_call_gives_its_reason(shop, heard):
    task = shop.task("job", lock_conflict="drop")
    with shop.rival(7), pytest.raises(DuplicateTask) as caught:
        task.apply([7], task_id="late").get()

    *_, dropped = heard(task)
    assert (dropped.name, dropped.task_id) == ("lock_dropped", "late")
    assert dropped.keys == ("account:7",)
    assert dropped.reason == str(caught.value)
    assert "rival-id" in dropped.reason


def test_a_call_that_is_not_sent_is_reported_by_its_producer(shop, heard):
    task = shop.task("job", lock_unique="until_done")
    first = task.delay(7)
    task.delay(7)

    (dropped,) = heard(task)
    assert (dropped.name, dropped.task_id, dropped.keys) == ("lock_dropped", None, ())
    assert first.id in dropped.reason


@pytest.mark.parametrize(("mode", "state"), [("interrupt", "FAILURE"), ("continue", "SUCCESS")])
def test_a_loss_is_reported_once(shop, heard, mode, state):
    task = shop.loser(lock_lost=mode)
    assert task.apply([7]).state == state

    until(lambda: len(heard(task)) >= 3)
    assert sorted(names(heard(task))) == ["acquired", "lost", "released"]


def test_a_broken_receiver_fails_no_task_and_keeps_no_lock(shop, stack):
    def broken(**_):
        raise RuntimeError

    for signal in (signals.lock_acquired, signals.lock_released):
        signal.connect(broken)
        stack.callback(signal.disconnect, broken)

    assert shop.task("job", lambda: "done").apply([7]).get() == "done"
    until(lambda: shop.locks.try_lock("account:7"), 10).release()


def test_the_receiver_in_the_docs_works(shop, stack):
    alerts = []
    exec(code_in("observe-locks")[0], page := {"alert": alerts.append})
    stack.callback(signals.lock_lost.disconnect, page["report_loss"])

    with pytest.raises(LockLost):
        shop.loser().apply([7], task_id="slow").get()

    (alert,) = alerts
    assert alert.startswith("loser[slow] lost account:7 after")
