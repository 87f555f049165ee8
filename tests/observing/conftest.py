import threading
from contextlib import contextmanager

import pytest
from celery import Celery

from celery_redlock import LockedTask, Redlock, current_lease

from ..support.waiting import until


class Shop:
    """Tasks that run in the test's own process, all on the key "account:<number>"."""

    def __init__(self, nodes, prefix):
        self.app = Celery(broker="memory://", set_as_current=False)
        self.app.conf.update(redlock_nodes=[node.url for node in nodes], redlock_prefix=prefix)
        self.locks = Redlock.for_app(self.app)
        with self.locks.lock("ready", wait=30):
            pass

    def task(self, name, body=lambda: None, **options):
        def run(number):
            return body()

        options = {"base": LockedTask, "lock_key": "account:{number}", **options}
        return self.app.task(run, name=name, shared=False, lazy=False, **options)

    def loser(self, **options):
        """Declare a task that outlasts its lease."""

        def outlast():
            until(lambda: not current_lease().held)

        return self.task("loser", outlast, lock_max_hold=0.2, **options)

    @contextmanager
    def rival(self, number, leaves=lambda: False):
        """Have the task "rival" hold a key in another thread, until it `leaves` or we do."""
        started, done = threading.Event(), threading.Event()

        def hold():
            started.set()
            until(lambda: done.is_set() or leaves(), 60)

        thread = threading.Thread(
            target=self.task("rival", hold).apply, args=[[number]], kwargs={"task_id": "rival-id"}
        )
        thread.start()
        try:
            assert started.wait(30)
            yield
        finally:
            done.set()
            thread.join()


@pytest.fixture
def shop(steady, prefix):
    return Shop(steady[:3], prefix)
