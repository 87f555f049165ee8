"""Start `celery -A shop.celery worker` and `flask -A shop run` in this folder."""

import os
import time

from celery import Celery, Task
from flask import Flask, current_app
from redis import Redis

from celery_redlock import LockedTask

REDIS_URL = os.environ.get("REDIS_URL", "redis://localhost:6379/0")

app = Flask(__name__)
app.config["CELERY"] = {"broker_url": REDIS_URL, "result_backend": REDIS_URL}
app.config["SEATS"] = 3
store = Redis.from_url(REDIS_URL)


class FlaskTask(Task):
    """The recipe from Flask's documentation."""

    def __call__(self, *args, **kwargs):
        with app.app_context():
            return self.run(*args, **kwargs)


celery = Celery(app.name, task_cls=FlaskTask)
celery.config_from_object(app.config["CELERY"])
celery.set_default()


@celery.task(base=LockedTask, lock_key="show:{show}")
def book(show):
    seat = int(store.get(f"sold:{show}") or 0) + 1
    if seat > current_app.config["SEATS"]:
        return "sold out"
    time.sleep(0.1)  # take the payment
    store.set(f"sold:{show}", seat)
    return f"seat {seat}"


@app.post("/shows/<show>/bookings")
def start_booking(show):
    return {"id": book.delay(show).id}, 202


@app.get("/bookings/<booking>")
def show_booking(booking):
    result = book.AsyncResult(booking)
    return {"outcome": result.get() if result.ready() else None}
