"""What type checkers know of a locked task: its arguments, its result and its options.

celery-types gives `app.task(base=..., **options)` no way to check the options, or to pass the
function's signature on to the task. `locked_task` does both.
"""

from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import TYPE_CHECKING, Any, Generic, ParamSpec, TypedDict, TypeVar

from .._base.values import Duration
from .declared import Conflict, DeclaredTask, KeyForm, Lost, Unique

if TYPE_CHECKING:
    from celery.canvas import Signature
    from celery.result import AsyncResult, EagerResult

    P = ParamSpec("P", default=...)
    R = TypeVar("R", default=Any, covariant=True)  # noqa: PLC0105

    class Result(AsyncResult[R], Generic[R]):  # type: ignore[misc]
        """At run time, Celery's own result with one more attribute."""

        #: Whether this is the result of an equal, earlier call, and nothing was sent.
        deduplicated: bool

    class TypedTask(DeclaredTask, Generic[P, R]):
        """The ways to call a task. Those `on_commit` exist only under Django."""

        def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R: ...
        def delay(self, *args: P.args, **kwargs: P.kwargs) -> Result[R]: ...
        def apply(self, *args: Any, **options: Any) -> EagerResult[R]: ...
        def signature(self, *args: Any, **options: Any) -> Signature[R]: ...
        def s(self, *args: Any, **kwargs: Any) -> Signature[R]: ...
        def si(self, *args: P.args, **kwargs: P.kwargs) -> Signature[R]: ...
        def delay_on_commit(self, *args: P.args, **kwargs: P.kwargs) -> None: ...
        def apply_async_on_commit(self, *args: Any, **options: Any) -> None: ...

else:
    P = R = Any

    class TypedTask(DeclaredTask):
        """`LockedTask[[int], str]` is `LockedTask` itself, so it can stand as a `base`."""

        def __class_getitem__(cls, _parameters):
            return cls


class TaskOptions(TypedDict, total=False):
    """The keywords of `locked_task`."""

    lock_key: KeyForm | None
    lock_keys: KeyForm | None
    lock_conflict: Conflict
    lock_max_wait: Duration | None
    lock_max_hold: Duration | None
    lock_limit: int | Callable[..., int]
    lock_ordered: bool
    lock_unique: Unique | None
    lock_unique_key: KeyForm | None
    lock_debounce: Duration | None
    lock_debounce_max: Duration | None
    lock_cooldown: Duration | None
    lock_lost: Lost

    # Celery's own.
    acks_late: bool
    acks_on_failure_or_timeout: bool
    autoretry_for: Sequence[type[BaseException]]
    compression: str
    default_retry_delay: float
    dont_autoretry_for: Sequence[type[BaseException]]
    exchange: str
    expires: float | datetime | None
    ignore_result: bool
    lazy: bool
    max_retries: int | None
    name: str
    on_failure: Callable[..., object]
    on_retry: Callable[..., object]
    on_success: Callable[..., object]
    priority: int | None
    pydantic: bool
    pydantic_context: Mapping[str, Any] | None
    pydantic_dump_kwargs: Mapping[str, Any] | None
    pydantic_strict: bool
    queue: str
    rate_limit: str | float | None
    reject_on_worker_lost: bool
    retry_backoff: float
    retry_backoff_max: float
    retry_jitter: bool
    retry_kwargs: Mapping[str, Any]
    routing_key: str
    send_events: bool
    serializer: str
    shared: bool
    soft_time_limit: float | None
    store_errors_even_if_ignored: bool
    throws: tuple[type[Exception], ...]
    time_limit: float | None
    track_started: bool
    trail: bool
    typing: bool
