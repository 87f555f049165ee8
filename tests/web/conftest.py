import pytest
from celery import Celery

from celery_redlock.web import create_app

from .reading import Reader
from .states import Staged


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    """On a busy machine, a page must not give up on a look-up that the test is about."""
    monkeypatch.setattr("celery_redlock.web.lookups._PATIENCE", 30)


@pytest.fixture
def staged(monkeypatch):
    staged = Staged()
    monkeypatch.setattr("celery_redlock.web.app.Inspector", lambda app: staged)
    return staged


@pytest.fixture
def read(stack):
    """Make the web app of a Celery app, which stops looking when the test ends."""

    def read(app=None, interval=3600, **options):
        app = app or Celery("shop", set_as_current=False)
        reader = Reader(create_app(app, interval=interval, **options))
        stack.callback(setattr, reader.watch, "idle_after", 0)
        return reader

    return read


@pytest.fixture
def reader(staged, read):
    return read()
