"""The worker's loop misses nothing that other threads post to it."""

from types import SimpleNamespace

from celery import Celery
from kombu.asynchronous import Hub

from celery_redlock._celery.worker.loop import Loop


def test_what_is_posted_runs_though_its_wake_up_was_read_with_the_childrens_reports(stack):
    stack.callback((hub := Hub()).close)
    app, pool, ran = Celery(set_as_current=False), SimpleNamespace(is_green=False), []
    loop = Loop(SimpleNamespace(app=app, pool=pool, hub=hub, create_task_handler=list), print)
    loop.open()
    loop.post(lambda: ran.append(True))
    loop.hear()
    next(hub.loop)
    loop.close()
    assert ran
