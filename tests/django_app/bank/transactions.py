"""Locks inside `atomic()`."""

import threading
from contextlib import nullcontext, suppress

import pytest
from django.conf import settings
from django.db import IntegrityError, connection
from django.db.transaction import atomic, on_commit
from django.test import Client, TestCase

from celery_redlock import LockLost, LockTimeout, Redlock, signals, testing
from celery_redlock._lease import transactions
from celery_redlock.inspect import Inspector

from ...support.looking import granted
from ...support.waiting import until
from . import tasks
from .models import Account
from .tasks import add, deposit, locks, reads


def in_a_block(amount):
    with locks.lock("account"):
        add(amount)


def with_a_lease(amount):
    with until(lambda: locks.try_lock("account")):
        add(amount)


WAYS = {
    "direct": deposit,
    "eager": deposit.delay,
    "nested": tasks.deposit_all,
    "lock": in_a_block,
    "try_lock": with_a_lease,
}
each_way = pytest.mark.parametrize("way", WAYS.values(), ids=WAYS)


def balance():
    return Account.objects.get(pk=1).balance


def is_free():
    return granted(locks, "account")


def has_a_waiter():
    return Inspector(tasks.app).key("account").in_line


def race(way, elsewhere, rival=deposit):
    """Add 100 in a transaction, and commit once a rival's deposit of 1 has read or is waiting."""
    with atomic():
        way(100)
        other = elsewhere(rival, 1)
        until(lambda: len(reads) == 2 or has_a_waiter() or other.done())
    other.result(30)
    return balance()


@each_way
def test_the_next_holder_reads_what_was_committed(way, elsewhere):
    assert race(way, elsewhere) == 101


@each_way
def test_released_with_its_block_the_deposit_would_be_lost(way, elsewhere, monkeypatch):
    monkeypatch.setattr(transactions, "keep", lambda *_: False)
    assert race(way, elsewhere) == 1


@each_way
def test_no_call_is_dropped_for_work_that_may_be_rolled_back(way, elsewhere):
    assert race(way, elsewhere, tasks.deposit_unless_busy) == 101


@each_way
def test_a_rollback_releases(way):
    with suppress(KeyError), atomic():
        way(100)
        assert not is_free()
        raise KeyError
    assert is_free()
    assert balance() == 0


@each_way
def test_the_transaction_can_lock_the_key_again(way):
    with atomic():
        way(100)
        with locks.lock("account", wait=0):
            deposit(1)
        deposit.delay(1)
        assert not is_free()
    assert is_free()
    assert balance() == 102


def test_savepoints_release_nothing():
    with atomic():
        with suppress(KeyError), atomic():
            deposit(100)
            raise KeyError
        assert not is_free()
        with atomic():
            deposit(1)
        assert not is_free()
    assert is_free()
    assert balance() == 1


def test_a_block_that_raises_keeps_its_lock_too():
    with atomic():
        with suppress(KeyError), locks.lock("account"):
            raise KeyError
        assert not is_free()
    assert is_free()


def test_a_transaction_inside_the_block_and_an_explicit_release_change_nothing():
    with locks.lock("account"), atomic():
        deposit(1)
    assert is_free()
    with atomic():
        with locks.lock("account") as lease:
            pass
        lease.release()
        assert is_free()


def test_the_last_of_several_databases_releases():
    with atomic("other"):
        with atomic():
            deposit(1)
        assert not is_free()
    assert is_free()


def test_callbacks_come_after_the_release():
    seen = []
    with atomic():
        on_commit(lambda: seen.append(is_free()))
        deposit(1)
    assert seen == [True]


def test_a_commit_that_fails_releases():
    def dangle():
        deposit(1)
        with connection.cursor() as cursor:  # foreign keys are checked at the commit
            cursor.execute("INSERT INTO bank_savings (account_ptr_id, rate) VALUES (99, 0)")
        assert not is_free()

    with pytest.raises(IntegrityError):
        atomic(dangle)()
    assert is_free()


def test_a_closed_connection_releases():
    with atomic():
        deposit(1)
        connection.close()
        assert is_free()
    assert balance() == 0


def test_an_interrupt_just_after_the_commit_leaves_no_key(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(transactions._Watch, "_end", lambda _: None)
        atomic(deposit)(1)
    assert until(is_free, 10)
    atomic(deposit)(1)
    assert balance() == 2


@each_way
def test_a_lease_lost_before_the_commit_rolls_back(way):
    committed = []

    @atomic
    def deposit_and_lose():
        way(100)
        on_commit(lambda: committed.append(True))
        testing.lose(deposit, 100)

    with pytest.raises(LockLost):
        deposit_and_lose()
    atomic(deposit)(1)
    assert (balance(), committed) == (1, [])


def test_unless_the_task_asks_to_continue():
    with atomic():
        tasks.deposit_whatever_happens(100)
        testing.lose(deposit, 100)
    assert balance() == 100


def test_the_release_is_signalled_when_it_happens():
    released = []

    def note(**_):
        released.append(connection.in_atomic_block)

    signals.lock_released.connect(note)
    atomic(deposit)(1)
    signals.lock_released.disconnect(note)
    assert released == [False]


def test_transactions_that_lock_in_opposite_orders_do_not_hang(elsewhere):
    brief = Redlock(settings.CELERY_BROKER_URL, prefix="brief", ttl=3, restart_guard=False)
    both_hold_one = threading.Barrier(2, timeout=30)

    @atomic
    def take(first, second):
        with brief.lock(first):
            both_hold_one.wait()
        with brief.lock(second):
            pass

    calls = [elsewhere(take, *keys) for keys in ("ab", "ba")]
    assert LockTimeout in [type(call.exception(30)) for call in calls]
    assert granted(brief, ["a", "b"])


@pytest.mark.parametrize(("amount", "left"), [(1, 2), (500, 0)])
def test_atomic_requests(amount, left):
    with pytest.raises(ValueError, match="too much") if amount > 100 else nullcontext():
        assert Client().get(f"/{amount}").json() == {"free": False}
    assert is_free()
    assert balance() == left


def test_a_shared_task_has_djangos_methods_and_settings():
    with atomic():
        deposit.delay_on_commit(100)
        tasks.deposit_fenced.apply_async_on_commit((1,))
        assert balance() == 0
    assert balance() == 101
    assert deposit._context.locker.settings.prefix == "bank"


class TestInDjangosTestCase(TestCase):
    databases = "__all__"

    def test_a_lock_ends_with_its_block_and_adds_no_callback(self):
        with self.captureOnCommitCallbacks() as callbacks, atomic():
            deposit(1)
        assert is_free()
        assert callbacks == []
