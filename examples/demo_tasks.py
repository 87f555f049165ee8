"""The app that the demo's workers run: one body, declared without and with the lock."""

import os
import time

from celery import Celery
from redis import Redis

from celery_redlock import LockedTask

app = Celery("demo", broker=os.environ["DEMO_BROKER"], backend=os.environ["DEMO_BROKER"])
app.conf.redlock_nodes = os.environ["DEMO_NODES"]
app.conf.worker_prefetch_multiplier = 1
bank = Redis.from_url(os.environ["DEMO_BROKER"])


def deposit(task, account, amount):
    began = time.time()
    balance = int(bank.get(account) or 0)
    time.sleep(0.15)  # a deposit that lands now is overwritten by the next line
    bank.set(account, balance + amount)
    return task.request.hostname, began, time.time()


unlocked = app.task(deposit, name="unlocked", bind=True)
locked = app.task(deposit, name="locked", bind=True, base=LockedTask, lock_key="account:{account}")
