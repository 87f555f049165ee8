"""The code of a migration page, as it stands at each stage of the deployment."""

import os
import re
import time
from functools import partial
from types import SimpleNamespace

from celery import Celery

from celery_redlock.signals import lock_waiting

from ..support.witness import Witness
from .pages import code_in

STAGES = ["before", "step-1", "step-2", "after"]


def make_app(url):
    app = Celery("migration", broker=url, backend=url, set_as_current=False)
    app.conf.ONCE = {"backend": "celery_once.backends.Redis", "settings": {"url": url}}
    return app


def declare(app, page, stage, name, body=None):
    """Run the page's code, and return its task under another name."""
    before, after, first, bridge = code_in(page)
    second = re.sub(r"class Bridge.*\n.*\n", bridge, first)
    task = partial(app.task, name=name, shared=False, lazy=False)
    names = {"__name__": __name__, "app": SimpleNamespace(task=task), "rebuild_index": body}
    exec(dict(zip(STAGES, (before, first, second, after), strict=True))[stage], names)
    return names["reindex"]


def rebuild_index(shop_id):
    witness = Witness(".")
    witness.note("start", shop=shop_id)
    while not witness.is_open(shop_id):
        time.sleep(0.005)
    witness.note("end", shop=shop_id)
    return shop_id


def note_waiting(task_id, **_):
    Witness(".").note("waiting", id=task_id)


if "MIGRATION_PAGE" in os.environ:
    lock_waiting.connect(note_waiting)
    # One worker plays every stage: the task's name says which stage's code receives the message.
    app = make_app(os.environ["REDIS_URL"])
    for stage in STAGES:
        declare(app, os.environ["MIGRATION_PAGE"], stage, stage, rebuild_index)
