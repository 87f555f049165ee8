from celery import Celery, shared_task

from celery_redlock import LockedTask, Redlock, locked_task

from .models import Account

app = Celery("bank")
app.config_from_object("django.conf:settings", namespace="CELERY")
app.set_default()
locks = Redlock.for_app(app)
#: The balances that deposits have read.
reads = []


def add(amount):
    account = Account.objects.get(pk=1)
    reads.append(account.balance)
    account.balance += amount
    account.save()


@shared_task(base=LockedTask, lock_key="account")
def deposit(amount):
    add(amount)


@shared_task(base=LockedTask, lock_key="account", lock_conflict="drop")
def deposit_unless_busy(amount):
    add(amount)


@shared_task(base=LockedTask, lock_key="account", lock_lost="continue")
def deposit_whatever_happens(amount):
    add(amount)


@shared_task(base=LockedTask, lock_key="batch")
def deposit_all(*amounts):
    for amount in amounts:
        deposit(amount)


@locked_task(lock_key="account")
def deposit_fenced(amount):
    account = Account.fenced(pk=1)
    account.balance += amount
    account.save()
