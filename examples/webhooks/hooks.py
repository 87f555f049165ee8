"""Start `celery -A hooks.celery worker` and `flask -A hooks run` in this folder."""

import os

from celery import Celery
from flask import Flask, request
from redis import Redis

from celery_redlock import LockedTask, LockUnavailable

REDIS_URL = os.environ.get("REDIS_URL", "redis://localhost:6379/0")

app = Flask(__name__)
celery = Celery("hooks", broker=REDIS_URL)
store = Redis.from_url(REDIS_URL, decode_responses=True)


@celery.task(
    base=LockedTask,
    bind=True,
    lock_key="customer:{customer}",
    lock_ordered=True,
    acks_late=True,
    autoretry_for=(ConnectionError,),
    default_retry_delay=0.5,
)
def apply_event(self, customer, kind):
    if kind == "paid" and not self.request.retries:
        raise ConnectionError("The ledger is busy")  # the customer's later events wait for this one
    store.rpush(f"history:{customer}", kind)


@app.post("/customers/<customer>/events")
def receive(customer):
    try:
        return {"id": apply_event.delay(customer, request.args["kind"]).id}, 202
    except LockUnavailable:  # nothing was sent, so the provider must send it again
        return {"error": "Try again"}, 503


@app.get("/customers/<customer>/events")
def history(customer):
    return store.lrange(f"history:{customer}", 0, -1)
