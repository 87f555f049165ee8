"""Faults that Celery's own integration tests have found."""

import threading
from unittest.mock import Mock

import pytest
from celery import Celery

from celery_redlock._celery.worker.loop import Loop
from celery_redlock._celery.worker.pipe import Pipe
from celery_redlock._lease.watchdog import supervisor

from ..support.waiting import throughout, until


@pytest.fixture
def open_loop(monkeypatch, tmp_path):
    """Make the loops of workers in one process, as `start_worker` does. With no hub, a thread."""
    monkeypatch.setattr(supervisor, "make_folder", lambda: tmp_path)

    def open_loop(hub, on_start=lambda serial: None):
        loop = Loop(Mock(app=Celery(set_as_current=False), hub=hub), on_start)
        loop.open()
        return loop

    return open_loop


def test_a_stopped_worker_leaves_the_next_one_its_childrens_reports(open_loop, tmp_path):
    stolen, heard = [], []
    open_loop(None, stolen.append).close()
    loop = open_loop(Mock(), heard.append)
    Pipe.of(tmp_path).write(7)
    throughout(0.2, lambda: not stolen)
    loop.hear()
    assert heard == [7]


def test_a_stopped_worker_does_not_keep_the_next_one_asleep(open_loop):
    for _ in range(3):
        open_loop(None).close()
    loop = open_loop(None)
    for _ in range(50):
        done = threading.Event()
        loop.post(done.set)
        assert done.wait(0.9)  # unwoken, it looks once a second


def test_a_report_from_between_two_connections_is_heard(open_loop, tmp_path):
    heard = []
    loop = open_loop(None, heard.append)
    loop.close()
    Pipe.of(tmp_path).write(7)
    loop.open()
    until(lambda: heard == [7])
    loop.close()
