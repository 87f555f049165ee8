"""The worker's loop misses nothing that other threads post to it."""

from types import SimpleNamespace

from celery import Celery
from kombu.asynchronous import Hub

from celery_redlock._celery.worker.loop import Loop
from celery_redlock._lease.watchdog import supervisor


def test_what_is_posted_runs_though_its_wake_up_was_read_with_the_childrens_reports(
    stack, monkeypatch, tmp_path
):
    # The real folder would make later tests take this process for a worker.
    monkeypatch.setattr(supervisor, "make_folder", lambda: tmp_path)
    stack.callback((hub := Hub()).close)
    app, pool, ran = Celery(set_as_current=False), SimpleNamespace(is_green=False), []
    loop = Loop(SimpleNamespace(app=app, pool=pool, hub=hub, create_task_handler=list), print)
    loop.open()
    loop.post(lambda: ran.append(True))
    loop.hear()
    next(hub.loop)
    loop.close()
    assert ran
