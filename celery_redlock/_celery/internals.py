"""Every private name of Celery, kombu and billiard that the library uses. `check` looks for them.

A producer imports this too, so the worker's modules are imported lazily.
"""

import functools
import inspect
import traceback
from collections.abc import Callable, Iterable, Mapping
from contextvars import ContextVar
from typing import Any

import celery
import kombu
from celery import canvas
from celery.backends.base import Backend
lazy from billiard.einfo import ExceptionInfo
lazy from celery.app.amqp import AMQP
lazy from celery.app.trace import build_tracer
lazy from celery.concurrency.asynpool import AsynPool
lazy from celery.worker.consumer import Consumer as WorkerConsumer
lazy from celery.worker.consumer import Tasks
lazy from celery.worker.consumer.consumer import Evloop
lazy from celery.worker.control import Panel
lazy from celery.worker.request import Request
lazy from kombu.messaging import Consumer
lazy from kombu.transport import virtual
lazy from kombu.utils.limits import TokenBucket

from .._base.errors import ConfigurationError

# Tasks and results.


def is_decorated(task_class: type) -> bool:
    """Say whether `app.task` made this very class from a function."""
    return "_decorated" in vars(task_class)


def validates_models(function: Callable[..., Any]) -> bool:
    """Say whether it is the wrapper that `pydantic=True` adds."""
    code = getattr(function, "__code__", None)
    return code is not None and "validate_argument" in code.co_freevars


def validation_terms(function: Callable[..., Any]) -> tuple[dict[str, Any], bool]:
    """Return the context with which that wrapper validates, and whether it does so strictly."""
    validate = inspect.getclosurevars(function).nonlocals["validate_argument"]
    known = inspect.getclosurevars(validate).nonlocals
    own = {"celery_app": known["app"], "celery_task_name": known["task_name"]}
    return known["context"] | own, known["strict"]


def with_tracer_inside[C: type](wrapper: Callable[..., Any]) -> Callable[[C], C]:
    """Decorate a task class, so that a worker calls `wrapper(task, tracer, *its arguments)`."""

    def store(task: Any, tracer: Any) -> None:
        vars(task)["__trace__"] = tracer and functools.partial(wrapper, task, tracer)

    def decorate(task_class: C) -> C:
        task_class.__trace__ = property(lambda task: vars(task).get("__trace__"), store)  # type: ignore[attr-defined]
        return task_class

    return decorate


def rebuild_tracer(task: Any) -> None:
    """Have a spawned child see a change to the task's methods."""
    task.__trace__ = build_tracer(task.name, task, task.app.loader, app=task.app)


def untraced(outcome: object) -> tuple[Any, ...]:
    """Make a tracer's answer that gives `outcome` to the main process as a success's value."""
    return None, None, 0.0, outcome


#: Set inside an eager chain or chord, which tells its steps nothing of that.
in_eager_workflow: ContextVar[bool] = ContextVar("in_eager_workflow", default=False)
#: Set while Celery itself sends what follows a task: its links, its chain or its chord's body.
in_follow_up: ContextVar[bool] = ContextVar("in_follow_up", default=False)
#: How many publishes are under way. One is inside another if a router or a receiver sends a task.
publishes: ContextVar[int] = ContextVar("publishes", default=0)


def follow_eager_workflows() -> None:
    """Have `in_eager_workflow` set."""
    for kind in canvas._chain, canvas._chord:
        kind.apply = _setting(in_eager_workflow, kind.apply)


def follow_successes() -> None:
    """Have the other two set. Other packages' backends send a chord's body in their own way."""
    AMQP._retry_publish = _setting(in_follow_up, AMQP._retry_publish)
    Backend.mark_as_done = _setting(in_follow_up, Backend.mark_as_done)
    send = celery.Celery.send_task

    @functools.wraps(send)
    def sending(*args: Any, **kwargs: Any) -> Any:
        with publishes.set(publishes.get() + 1):
            return send(*args, **kwargs)

    celery.Celery.send_task = sending


def follow_errbacks(wrapper: Callable[..., None]) -> None:
    """Have Celery call `wrapper(its own way, request, error, traceback)` for a task's errbacks."""
    call = Backend._call_task_errbacks

    @functools.wraps(call)
    def calling(backend: Any, *failure: Any) -> None:
        wrapper(functools.partial(call, backend), *failure)

    Backend._call_task_errbacks = calling


def _setting(flag: ContextVar[bool], method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def flagged(*args: Any, **kwargs: Any) -> Any:
        with flag.set(True):
            return method(*args, **kwargs)

    return flagged


def is_from_dead_channel(error: AttributeError) -> bool:
    """Say whether kombu has raised this on a channel whose connection it had given up."""
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    return error.obj is None and frame.f_globals["__name__"].startswith("kombu.transport.")


# The worker's requests.


def request_base() -> type:
    """Make a base for a `Request`, which hears of revokes as `on_revoked(terminated, expired)`."""

    class Base(Request):  # type: ignore[misc]
        def _announce_revoked(
            self, reason: str, terminated: bool, signum: Any, expired: bool
        ) -> None:
            if self.on_revoked(terminated=terminated, expired=expired):
                super()._announce_revoked(reason, terminated, signum, expired)
            else:
                self._already_revoked = True

        @property
        def was_revoked(self) -> bool:
            return bool(self._already_revoked)

    return Base


def was_cancelled(request: Any) -> bool:
    """Say whether a lost connection or a cold shutdown has ended a request, with no signal."""
    return bool(request._already_cancelled)


def refund(consumer: Any, task_name: str) -> None:
    """Give back the rate limit's token after an attempt that ran nothing."""
    if bucket := consumer.task_buckets.get(task_name):
        bucket._tokens = min(bucket._tokens + 1, bucket.capacity)


def spare_rate_limit(consumer: Any, is_spared: Callable[[Any], bool]) -> None:
    """Let some requests go to the pool without waiting for a token, or spending one."""

    def sparing(limit: Callable[..., Any]) -> Callable[..., Any]:
        return lambda request, bucket, tokens: limit(
            request, TokenBucket(1) if is_spared(request) else bucket, tokens
        )

    consumer._limit_task = sparing(consumer._limit_task)
    consumer._limit_post_eta = sparing(consumer._limit_post_eta)


@functools.cache
def hear_dead_children() -> None:
    """Have the prefork pool read a dead child's pipe before it gives the child's task to another.

    It skips that for a child that dies while it reaps another, and so takes a started task for
    unsent. The body would run twice, or meet a held lock with its message acknowledged.
    """
    give_to_another = AsynPool.on_partial_read

    @functools.wraps(give_to_another)
    def on_partial_read(pool: Any, job: Any, child: Any) -> Any:
        pool.process_flush_queues(child)
        return give_to_another(pool, job, child)

    AsynPool.on_partial_read = on_partial_read


@functools.cache
def hear_base_exceptions(pool_class: Any) -> None:
    """Have a pool other than prefork report a body's `BaseException` as a failure.

    It gives that to the callback for a success, which raises. The request would stay on the books.
    """
    apply = pool_class.apply_async

    @functools.wraps(apply)
    def apply_async(pool: Any, *args: Any, **options: Any) -> Any:
        success, failure = options.get("callback"), options.get("error_callback")
        if success and failure:
            options["callback"] = lambda outcome: (
                failure if isinstance(outcome, ExceptionInfo) else success
            )(outcome)
        return apply(pool, *args, **options)

    pool_class.apply_async = apply_async


# The worker's consumer.


def follow_connections(
    consumer: Any, opened: Callable[[], object], closing: Callable[[], object]
) -> None:
    """Call these as each broker connection begins and ends.

    No bootstep does this, because the first locked task may come with a reload, when all have run.
    """

    def after(first: Callable[[], object], method: Callable[[Any], Any]) -> Callable[[Any], Any]:
        def both(consumer: Any) -> Any:
            first()
            return method(consumer)

        return both

    for step in consumer.steps:
        if isinstance(step, Evloop):
            step.start = after(opened, step.start)
        elif isinstance(step, Tasks):
            step.stop, step.shutdown = after(closing, step.stop), after(closing, step.shutdown)
    if consumer.task_consumer is not None:
        opened()


@functools.cache
def follow_commands(names: Iterable[str], around: Callable[..., Any]) -> None:
    """Have these remote commands run inside `around(consumer, arguments)`."""

    def following(command: Callable[..., Any], first: str) -> Callable[..., Any]:
        @functools.wraps(command)
        def followed(state: Any, *args: Any, **kwargs: Any) -> Any:
            with around(state.consumer, {first: args[0], **kwargs} if args else kwargs):
                return command(state, *args, **kwargs)

        return followed

    for name in names:
        Panel.data[name] = following(Panel.data[name], Panel.meta[name].variadic)


def note_queues(channel: Any) -> None:
    """Have kombu's Redis transport tell `queue_of` the queue, which its messages do not name."""
    transport = channel.connection

    def deliver(message: Any, queue: str) -> None:
        channel.redlock_queue = queue
        type(transport)._deliver(transport, message, queue)

    transport._deliver = deliver


def queue_of(consumer: Any, info: Mapping[str, Any]) -> str:
    """Name the queue of the message that is being received, which has this `delivery_info`."""
    if noted := getattr(consumer.task_consumer.channel, "redlock_queue", None):
        return str(noted)
    tags = consumer.task_consumer._active_tags
    names = [name for name, tag in tags.items() if tag == info.get("consumer_tag")]
    if not names and len(tags) == 1:
        names = list(tags)
    elif not names and hasattr(channel := consumer.task_consumer.channel, "_lookup"):
        bound = _bound(channel, info.get("exchange"), info.get("routing_key"))
        names = [name for name in bound if name in tags] or bound
    return str(names[0] if names else info.get("routing_key"))


@functools.lru_cache(maxsize=1024)
def _bound(channel: Any, exchange: str, routing_key: str) -> list[str]:
    return sorted(channel._lookup(exchange, routing_key))


def survive_crash(channel: Any) -> None:
    """Keep kombu from ending the worker when Redis dies while messages are unacknowledged.

    It would restore, acknowledge or reject them through a connection that it has taken apart.
    They stay in Redis, if that kept its data, until their visibility timeout.
    """

    def while_connected(method: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *args, **kwargs: (
            method(*args, **kwargs) if channel.connection and channel.connection.client else None
        )

    channel.qos.restore_unacked = while_connected(channel.qos.restore_unacked)
    channel.basic_ack = while_connected(channel.basic_ack)
    channel.basic_reject = while_connected(channel.basic_reject)


def check() -> None:
    """Raise unless the installed versions have all that a worker is about to use."""
    needed = {
        celery.Task: ["__trace__"],
        AMQP: ["_retry_publish"],
        Backend: ["_call_task_errbacks"],
        canvas: ["_chain", "_chord"],
        Request: ["_announce_revoked", "_already_revoked", "_already_cancelled"],
        AsynPool: ["on_partial_read", "process_flush_queues"],
        WorkerConsumer: ["_limit_task", "_limit_post_eta"],
        TokenBucket(1): ["_tokens"],
        Consumer(None): ["_active_tags"],
        virtual.Channel: ["_lookup"],
        virtual.Transport: ["_deliver"],
        virtual.QoS: ["restore_unacked"],
    }
    if lacking := [
        name for owner, names in needed.items() for name in names if not hasattr(owner, name)
    ]:
        raise ConfigurationError(
            f"celery_redlock cannot run on Celery {celery.__version__} with kombu "
            f"{kombu.__version__}, which lack {', '.join(lacking)}"
        )
