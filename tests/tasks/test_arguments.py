"""A key comes from the arguments that the body gets, and a task keeps its app's own class."""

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
from ..support.waiting import throughout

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


def test_a_call_that_maps_its_account_waits_for_that_account_in_no_slot(site):
    site.declare(job={"base": "renaming", "lock_key": "account:{key}"}).start(concurrency=2)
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


def test_a_body_that_is_handed_to_a_thread_has_its_lock(make_app):
    class Threaded(LockedTask):
        def __call__(self, *args):
            with ThreadPoolExecutor() as pool:
                return pool.submit(self.run, *args).result()

    @make_app().task(base=Threaded, lock_max_wait=5, **ACCOUNT)
    def pay(account):
        return current_lease().held

    assert pay.apply([7]).get()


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
