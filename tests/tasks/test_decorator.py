"""What `usage.py` has checkers believe is true at run time."""

import pytest
from celery import Celery

from celery_redlock import ConfigurationError, LockedTask, SingletonTask, current_lease, locked_task
from celery_redlock._celery.calls.options import NAMES
from celery_redlock._celery.typed import TaskOptions


@pytest.fixture
def app(steady, prefix):
    app = Celery(set_as_current=False)
    app.conf.update(redlock_nodes=steady[0].url, redlock_prefix=prefix, task_always_eager=True)
    return app


def test_every_option_has_a_type():
    assert {name for name in TaskOptions.__annotations__ if name.startswith("lock_")} == set(NAMES)


def test_the_decorator_declares_a_locked_task(app):
    @locked_task(app, base=SingletonTask, bind=True, lock_key="shop:{shop}", name="a", shared=False)
    def report(self, shop):
        return self.name, current_lease().keys

    result = report.delay(7)
    assert (result.get(), result.deduplicated) == (("a", ("shop:7",)), False)
    assert isinstance(report, SingletonTask)


def test_a_base_may_name_its_signature(app):
    @app.task(base=LockedTask[[int], str], lock_key="shop:{shop}", shared=False)
    def describe(shop):
        return current_lease().keys[0]

    assert describe(7) == "shop:7"


def test_the_decorator_needs_its_parentheses():
    with pytest.raises(ConfigurationError, match="parentheses"):
        locked_task(lambda: None)
