"""`FencedModel`, with one holder after another."""

import sys

import pytest
from django.test import override_settings

from celery_redlock import LockLost, RedlockError

from .models import Account, Savings
from .tasks import deposit_fenced, locks


def read(model=Account, pk=1, **more):
    with locks.lock("account") as lease:
        return model.fenced(lease, pk=pk, **more)


def stored(model=Account, pk=1):
    return model.objects.get(pk=pk)


def test_a_task_needs_to_name_no_lease_and_nobody_needs_django_celery_beat():
    deposit_fenced(100)
    first = stored().fence
    deposit_fenced(1)
    assert stored().balance == 101
    assert stored().fence > first > 0
    assert "django_celery_beat" not in sys.modules


def test_a_holder_may_read_and_save_again_and_delete():
    with locks.lock("account") as lease:
        for _ in range(2):
            account = Account.fenced(lease, owner="ann")
            account.balance += 1
            account.save()
            account.save(update_fields=["balance"])
        assert stored().balance == 2
        account.delete()
    assert not Account.objects.exists()


WRITES = {
    "save": lambda row: row.save(),
    "some fields": lambda row: row.save(update_fields=["balance"]),
    "refreshed": lambda row: (row.refresh_from_db(fields=["fence"]), row.save()),
    "delete": lambda row: row.delete(),
}


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_an_overtaken_holder_changes_nothing(write):
    stale, later = read(), read()
    stale.balance = 100
    with pytest.raises(LockLost, match=r"bank\.Account 1"):
        write(stale)
    assert (stored().balance, stored().fence) == (0, later.fence)


def test_nor_does_it_bring_a_deleted_row_back():
    stale = read()
    read().delete()
    with pytest.raises(LockLost):
        stale.save()
    assert not Account.objects.exists()


@pytest.mark.parametrize("fields", [None, ["rate"]])
def test_nor_change_a_child_table(fields):
    Savings.objects.create(pk=2)
    stale, later = read(Savings, 2), read(Savings, 2)
    stale.rate, later.rate = 9, 3
    later.save(update_fields=fields)
    with pytest.raises(LockLost):
        stale.save(update_fields=fields)
    assert stored(Savings, 2).rate == 3


def test_a_save_without_the_lock_never_lowers_the_fence():
    unlocked, holder = stored(), read()
    unlocked.owner = "bob"
    unlocked.save()
    assert (stored().owner, stored().fence) == ("bob", holder.fence)


def test_reading_needs_a_lease_that_is_held_and_the_latest():
    with pytest.raises(RedlockError, match="current_lease"):
        Account.fenced(pk=1)
    with locks.lock("account") as lease:
        Account.objects.update(fence=lease.token + 1)
        with pytest.raises(LockLost, match="later holder"):
            Account.fenced(lease, pk=1)
    with pytest.raises(LockLost, match="released"):
        Account.fenced(lease, pk=1)


def test_a_lookup_must_find_one_row():
    Account.objects.create(pk=2)
    with locks.lock("account") as lease:
        with pytest.raises(Account.DoesNotExist):
            Account.fenced(lease, pk=3)
        with pytest.raises(Account.MultipleObjectsReturned):
            Account.fenced(lease, owner="ann")
    assert not Account.objects.exclude(fence=0).exists()


class ReadsFromAReplica:
    def db_for_read(self, model, **hints):
        return "other"


def test_the_row_is_read_where_it_is_written():
    Account.objects.using("other").update(balance=7)
    assert read(using="other").balance == 7
    with override_settings(DATABASE_ROUTERS=[ReadsFromAReplica()]):
        assert read().balance == 0
