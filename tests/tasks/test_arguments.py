"""A key comes from the arguments that the body gets, and a task keeps its app's own class."""

import contextvars
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
from celery import Celery, Task
from celery.contrib.django.task import DjangoTask

from celery_redlock import (
    ConfigurationError,
    LockedTask,
    LockTimeout,
    Redlock,
    SingletonTask,
    current_lease,
)

from ..support.looking import granted
from ..support.site import results
from ..support.waiting import throughout, until

ACCOUNT = {"lock_key": "account:{account}", "shared": False}


@pytest.fixture
def make_app(steady, prefix):
    def make_app(**options):
        app = Celery(set_as_current=False, broker=steady[0].url, **options)
        app.conf.update(redlock_prefix=prefix, task_default_queue=prefix)
        return app

    return make_app


def is_held(app, key):
    with ThreadPoolExecutor() as pool:
        return not pool.submit(granted, Redlock.for_app(app), key).result()


@pytest.mark.parametrize("base", ["renaming", "swallowing"])
def test_a_call_that_maps_its_account_waits_for_that_account_in_no_slot(site, base):
    site.declare(job={"base": base, "lock_key": "account:{key}"}).start(concurrency=2)
    first = site.job.delay("7", gate="go")
    site.witness.wait("start")
    second = site.job.delay("old")
    site.witness.wait("waiting")
    assert site.plain.delay(1).get(30) == 1
    throughout(0.3, lambda: len(site.witness.events("start", task="job")) == 1)
    site.witness.open("go")
    assert results([first, second]) == ["7", "7"]
    assert site.witness.peak(task="job") == 1


def test_calls_that_map_to_each_others_keys_all_run(site):
    site.declare(job={"base": "renaming", "lock_key": "account:{key}"}).start()
    calls = [site.job.delay(key, sleep=0.01) for key in "ab" * 5]
    assert results(calls) == list("ba" * 5)
    assert site.witness.peak() == 1


class Mutating(LockedTask):
    def before_start(self, task_id, args, kwargs):
        kwargs["order"]["account"] = "7"


def test_so_does_one_whose_hook_changes_an_argument_in_place(make_app):
    app = make_app()

    @app.task(base=Mutating, lock_key="account:{order[account]}", shared=False)
    def pay(order):
        return is_held(app, "account:7"), current_lease().keys

    assert pay.apply(kwargs={"order": {"account": "old"}}).get() == (True, ("account:7",))
    assert not is_held(app, "account:7")


def decorator(change):
    def decorate(function):
        @functools.wraps(function)
        def wrapper(*args, **kwargs):
            return change(function, *args, **kwargs)

        return wrapper

    return decorate


renaming = decorator(lambda function, _account: function("7"))
injecting = decorator(lambda function, *args: function(object(), *args))
naming = decorator(lambda function, *args: function(*args, session=object()))
in_a_thread = decorator(
    lambda function, *args: ThreadPoolExecutor().submit(function, *args).result()
)


class Renaming:
    def __init__(self, function):
        functools.update_wrapper(self, function)
        self.function, self.calls = function, 0

    def __call__(self, _account):
        self.calls += 1
        return self.function("7")


@pytest.mark.parametrize("decorate", [Renaming, lambda body: in_a_thread(renaming(body))])
def test_so_are_objects_and_those_that_use_a_thread(make_app, decorate):
    app = make_app()
    decorated = decorate(lambda account: is_held(app, "account:7"))
    assert app.task(decorated, name="pay", base=LockedTask, **ACCOUNT)("old")
    assert getattr(decorated, "calls", 1) == 1


passing = decorator(lambda function, *args: function(*args))


@pytest.mark.parametrize("call", [lambda task, *a: task(*a), lambda task, *a: task.apply(a).get()])
def test_decorators_are_followed_to_the_body(make_app, call):
    app = make_app()

    @app.task(base=LockedTask, **ACCOUNT)
    @passing
    @renaming
    def mapped(account):
        return is_held(app, "account:7")

    @app.task(base=LockedTask, shared=False)
    @naming
    def with_session(account, session=None):
        return current_lease().held

    @app.task(base=LockedTask, **ACCOUNT)
    @injecting
    def shifted(session, account, amount=0):
        raise AssertionError("it would hold account:100")

    assert call(mapped, "old")
    assert call(with_session, 7)
    with pytest.raises(ConfigurationError, match="__signature__"):
        call(shifted, 7, 100)
    with pytest.raises(TypeError, match="__signature__"):
        call(shifted, 7)


@pytest.mark.parametrize("copied", [True, False])
def test_a_body_that_is_handed_to_a_thread_has_its_lock_or_is_refused(make_app, copied):
    class Threaded(LockedTask):
        def __call__(self, *args):
            run = contextvars.copy_context().run if copied else lambda call, *a: call(*a)
            with ThreadPoolExecutor() as pool:
                return pool.submit(run, self.run, *args).result()

    @make_app().task(base=Threaded, **ACCOUNT)
    def pay(account):
        return current_lease().held

    outcome = pay.apply([7]).result
    assert outcome is True if copied else "copy_context" in str(outcome)


@pytest.mark.parametrize("options", [{}, {"lock_unique": "until_done"}, {"lock_debounce": 1}])
def test_wrong_arguments_raise_what_celery_raises(make_app, options):
    @make_app().task(base=LockedTask, shared=False, **options)
    def pay(account):
        pass

    for call in (pay, pay.delay, lambda *args: pay.apply(args).get()):
        with pytest.raises(TypeError):
            call(1, 2)


class OwnTask(Task):
    lock_timeout = "the app's own business"
    max_retries = 11

    def __call__(self, *args, **kwargs):
        return ["in context", self.run(*args, **kwargs)]


class Base(LockedTask):
    max_retries = 12


@pytest.mark.parametrize("base", [LockedTask, SingletonTask, Base])
@pytest.mark.parametrize("way", ["task_cls", "attribute"])
def test_the_apps_own_task_class_stays(make_app, base, way):
    app = make_app(task_cls=OwnTask) if way == "task_cls" else make_app()
    if way == "attribute":
        app.Task = OwnTask

    @app.task(base=base, **ACCOUNT)
    def pay(account):
        return is_held(app, "account:7")

    assert pay(7) == pay.apply([7]).get() == ["in context", True]
    assert pay.max_retries == (12 if base is Base else 11)


def test_so_does_djangos_and_a_locked_one_lends_no_option(make_app):
    def job():
        pass

    assert make_app(task_cls=DjangoTask).task(job, base=LockedTask, shared=False).delay_on_commit
    task = make_app(task_cls=SingletonTask).task(job, base=LockedTask, shared=False)
    assert [task.delay().deduplicated for _ in range(2)] == [False, False]


def test_a_call_without_its_lock_runs_neither_the_apps_code_nor_a_retry(make_app):
    entered = []

    class Noting(Task):
        def __call__(self, *args):
            entered.append(args)
            return self.run(*args)

    def pay(account):
        entered.append(account)

    for app in (make_app(), make_app(task_cls=Noting)):
        options = {"lock_max_wait": 0, "autoretry_for": (Exception,), "max_retries": 1, **ACCOUNT}
        task = app.task(pay, base=LockedTask, on_retry=lambda *_: entered.append(1), **options)
        with Redlock.for_app(app).try_lock("account:7"), pytest.raises(LockTimeout):
            task.apply([7]).get()
    assert entered == []


ERRBACK = """
from celery import shared_task
from celery_redlock import LockedTask, current_lease
@shared_task(base=LockedTask, name="errback", **{options})
def errback(request, exc, traceback):
    app.witness.note("errback", id=request.id, held=current_lease().held)
"""


@pytest.mark.parametrize("options", [{}, {"lock_key": "k", "lock_conflict": "drop"}], ids=str)
@pytest.mark.parametrize("deed", ["fail", "stuck_in_c"])
def test_a_locked_errback_runs(site, options, deed):
    site.declare({}, ERRBACK.format(options=options), job={"lock_key": "k"}).start()
    errback = site.app.signature("errback")
    call = site.job.apply_async(kwargs={"do": deed}, time_limit=1, link_error=errback)
    assert site.witness.wait("errback", id=call.id).held
    assert site.job.delay(1).get(30) == 1


CROSSED_ERRBACKS = """
from celery import shared_task
from celery_redlock import LockedTask
for key in "12":
    def errback(request, exc, traceback):
        app.witness.note("errback")
    shared_task(base=LockedTask, name=f"undo{key}", lock_key=key)(errback)
"""


def test_errbacks_that_need_each_others_keys_both_run(site):
    site.declare({}, CROSSED_ERRBACKS, job={"lock_key": "{key}"}).start()
    for key, other in ("12", "21"):
        errback = site.app.signature(f"undo{other}")
        site.job.apply_async([key], {"gate": "go", "do": "fail"}, link_error=errback)
    site.witness.wait("start", 2)
    site.witness.open("go")
    site.witness.wait("errback", 2)


def test_a_hook_may_retry_a_call_that_gave_up(site):
    retry = (
        "tasks['job']['on_failure'] = lambda self, exc, *_: self.retry(countdown=0.2, throw=False)"
    )
    site.declare({}, retry, job={"lock_key": "k", "lock_max_wait": 0, "max_retries": None}).start()
    with site.locks.lock("k"):
        call = site.job.delay(1)
        until(call.ready)
    site.witness.wait("end")


INTERRUPTED_INNER_RUN = """
from celery.exceptions import SoftTimeLimitExceeded
from celery_redlock._celery.run.body import Run
def body(self, body=Run.body):
    if self.task.name == "inner":
        self.end = lambda done: None
        raise SoftTimeLimitExceeded
    return body(self)
Run.body = body
"""


def test_a_run_ends_though_an_interrupt_kept_one_inside_it_from_ending(site):
    site.declare({}, INTERRUPTED_INNER_RUN, job={"lock_key": "k"}, inner={"lock_key": "i"}).start()
    site.job.delay(do="queue_through_inner").get(30, propagate=False)
    until(lambda: site.is_free("k") and site.is_free("i"), 10)
