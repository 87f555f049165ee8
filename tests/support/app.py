"""The app under test, built from a plain description in both the test and its workers."""

import contextvars
import ctypes
import os
import signal
import sys
import time
from contextlib import suppress

from celery import Celery, Task, group
from celery.exceptions import Ignore, Reject

from celery_redlock import LockedTask, LockLost, Redlock, SingletonTask, current_lease, signals

from .witness import Witness


class Overriding(LockedTask):
    """Overrides every hook without super(), and `__call__` as Flask's recipe does."""

    def __call__(self, *args, **kwargs):
        return self.run(*args, **kwargs)

    def before_start(self, *args):
        self.app.witness.note("before_start")

    def after_return(self, *args):
        self.app.witness.note("after_return", held=current_lease().held)

    def apply_async(self, *args, **kwargs):
        return Task.apply_async(self, *args, **kwargs)


class Hooked(LockedTask):
    """Records its hooks, and lingers in `on_success` until the gate "hook" opens."""

    def on_retry(self, *args):
        self.app.witness.note("on_retry")

    def on_failure(self, *args):
        self.app.witness.note("on_failure")

    def on_success(self, *args):
        wait_for(self, "hook")


class Renaming(LockedTask):
    """Gives its body another key than the call has."""

    def __call__(self, key, **kwargs):
        return super().__call__({"old": "7", "a": "b", "b": "a"}.get(key, key), **kwargs)


class Swallowing(Renaming):
    def __call__(self, *args, **kwargs):
        with suppress(Exception):
            return super().__call__(*args, **kwargs)


class Hesitant(Task):
    """Retries the first call once, before its body."""

    def before_start(self, task_id, args, kwargs):
        if args[0] == 0 and not self.request.retries:
            raise self.retry(countdown=1)


class HesitantLocked(Hesitant, LockedTask):
    pass


class InOwnContext(Task):
    def __call__(self, *args, **kwargs):
        return contextvars.copy_context().run(self.run, *args, **kwargs)


class Cached(Task):
    def __call__(self, *args, **kwargs):
        return "cached"


BASES = {
    "hesitant": Hesitant,
    "hesitant, locked": HesitantLocked,
    "in own context": InOwnContext,
    "cached": Cached,
    "swallowing": Swallowing,
    "renaming": Renaming,
    "locked": LockedTask,
    "singleton": SingletonTask,
    "plain": Task,
    "overriding": Overriding,
    "hooked": Hooked,
}


def wait_for(task, gate):
    while not task.app.witness.is_open(gate):
        time.sleep(0.005)


def job(self, key=0, tag=None, sleep=0, gate=None, do=None):
    """Record a start, sleep, wait at a gate, `do` one of the `Deeds`, and record an end."""
    request, witness = self.request, self.app.witness
    facts = {"key": key, "tag": tag, "id": request.id, "task": self.name}
    witness.note("start", **facts, retries=request.retries, worker=request.hostname)
    try:
        time.sleep(sleep)
        if gate:
            wait_for(self, gate)
        return getattr(Deeds, do)(self, key) if do else key
    except BaseException as error:
        witness.note("error", **facts, kind=type(error).__name__)
        raise
    finally:
        witness.note("end", **facts)


class Deeds:
    def fail(task, key):
        raise ValueError(key)

    def fail_once(task, key):
        if not task.request.retries:
            raise ValueError(key)
        return key

    def retry_once(task, key):
        if not task.request.retries:
            raise task.retry(countdown=0)
        return key

    def retry_later(task, key):
        if not task.request.retries:
            raise task.retry(countdown=2)
        return key

    def replace_with_chain(task, key):
        plain = task.app.tasks["plain"]
        return task.replace(plain.si(key, "first", 0.1) | plain.si(key, "second", 0.1))

    def replace_here(task, key):
        return task.replace(group(task.si(*task.request.args) for _ in range(2)))

    def send_plain(task, key):
        task.app.tasks["plain"].delay(key, "outside", gate="never")

    def pause_key(task, key):
        Redlock.for_app(task.app).pause("k")

    def ignore(task, key):
        raise Ignore

    def reject(task, key):
        raise Reject("no", requeue=False)

    def requeue_once(task, key):
        if len(task.app.witness.events("start", id=task.request.id)) == 1:
            raise Reject("again", requeue=True)
        return key

    def exit(task, key):
        sys.exit(3)

    def replace(task, key):
        return task.replace(task.s(key, "replacement"))

    def replace_with_plain(task, key):
        return task.replace(task.app.tasks["plain"].s(key, "replacement", gate="replacement"))

    def queue_itself(task, key):
        if len(task.app.witness.events("start")) == 1:
            result = task.delay(*task.request.args, **task.request.kwargs)
            return [result.id, result.deduplicated]
        return key

    def publish_again(task, key):
        if len(task.app.witness.events("start")) == 1:
            task.signature_from_request().apply_async()
            raise Ignore

    def queue_through_inner(task, key):
        task.app.tasks["inner"](key, do="queue_job")

    def queue_job(task, key):
        task.app.tasks["job"].delay(key)

    def describe(task, key):
        request = task.request
        return {
            "id": request.id,
            "retries": request.retries,
            "custom": request.headers["custom"],
            "reprs": [request.argsrepr, request.kwargsrepr],
            "priority": request.delivery_info["priority"],
            "queue": request.delivery_info["routing_key"],
            "expires": request.expires,
            "key_type": type(key).__name__,
        }

    def began(task, key):
        return current_lease()._entry.attempt.began

    def keys(task, key):
        return current_lease().keys

    def token(task, key):
        return current_lease().token

    def hold_gil(task, key):
        ctypes.PyDLL(None).sleep(key)
        return current_lease().held

    def stuck_in_c(task, key):
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGURG, signal.SIGTERM})
        ctypes.PyDLL(None).sleep(60)

    def spin(task, key):
        while True:
            pass

    def swallow(task, key):
        while True:
            try:
                wait_for(task, "after")
            except LockLost:
                task.app.witness.note("swallowed")
            else:
                return key

    def held_after_gate(task, key):
        while current_lease().held:
            time.sleep(0.005)
        task.app.witness.note("noticed")
        return "finished"

    def fork(task, key):
        if not (child := os.fork()):
            try:
                current_lease().release()
                task.app.witness.note("forked")
                wait_for(task, "orphan")
            finally:
                os._exit(0)
        wait_for(task, "parent")
        return child

    def lock_more(task, key):
        locks = Redlock.for_app(task.app)
        with locks.lock(current_lease().keys[0], wait=0) as again:
            return [again is current_lease(), locks.try_lock("forgotten").held]

    def call_directly(task, key):
        return task(key, "nested")

    def hold_many(task, key):
        locks = Redlock.for_app(task.app)
        leases = [locks.try_lock(f"many:{n}") for n in range(key)]
        task.app.witness.note("holding")
        wait_for(task, "after")
        return sum(lease.held for lease in leases)


def build(folder, conf, tasks, shared=False):
    app = Celery("test", set_as_current=False)
    app.conf.update(conf)
    app.witness = witness = Witness(folder)
    for name, options in {"plain": {"base": "plain"}, **tasks}.items():
        base = BASES[options.get("base", "locked")]
        app.task(job, name=name, bind=True, shared=shared, **{**options, "base": base})

    def waiting(sender, task_id, **_):
        if sender.app is app:
            witness.note("waiting", id=task_id)

    def vanished(task_id, keys, **_):
        witness.note("vanished", id=task_id, keys=keys)

    if hasattr(signals, "lock_vanished"):  # the first release runs this app too
        app.note_vanished = signals.lock_vanished.connect(vanished)
    app.note_waiting = signals.lock_waiting.connect(waiting)
    return app
