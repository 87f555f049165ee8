"""The app that `make demo-web` keeps busy."""

import os
import random
import time

from celery import Celery

from celery_redlock import LockedTask

app = Celery("shop", broker=os.environ["DEMO_BROKER"])
app.conf.redlock_nodes = os.environ["DEMO_NODES"]


def work(seconds):
    time.sleep(seconds * random.uniform(0.6, 1.4))


@app.task(name="shop.settle", base=LockedTask, lock_key="account:{account}")
def settle(account):
    work(2.5)


@app.task(name="shop.import_feed", base=LockedTask, lock_key="imports", lock_limit=3)
def import_feed(feed):
    work(4)


@app.task(name="shop.reindex", base=LockedTask, lock_key="search:products", lock_cooldown=15)
def reindex():
    work(1)


@app.task(name="shop.export", base=LockedTask, lock_key="export:ledger")
def export():
    work(90)
