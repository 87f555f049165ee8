"""What a locked task declares, as the layers below the task class see it."""

import functools
from collections import deque
from collections.abc import Callable, Sequence
from typing import Any, Literal

from celery import Task

from .._base.rules import Key
from .._base.values import Duration
from .calls.options import Options
from .context import Context

type KeyForm = Key | Callable[..., Any] | Sequence[Key | Callable[..., Any]]
type Conflict = Literal["retry", "drop"]
type Unique = Literal["until_start", "until_done"]
type Lost = Literal["interrupt", "continue"]


class DeclaredTask(Task):  # type: ignore[misc]
    """The options of a `LockedTask`, and what is derived from them."""

    #: A template such as `"account:{account_id}"`, a list of parameter names, or a callable that
    #: takes the task's arguments. By default, the task's name and all its arguments.
    lock_key: KeyForm | None = None
    #: Several keys, taken all or none: a list of templates, or a callable that returns keys.
    lock_keys: KeyForm | None = None
    #: `"retry"` waits for a turn. `"drop"` ends with `DuplicateTask` if anyone holds the key.
    lock_conflict: Conflict = "retry"
    #: After waiting this long in all, fail with `LockTimeout`.
    lock_max_wait: Duration | None = None
    #: After holding this long, the lease is lost.
    lock_max_hold: Duration | None = None
    #: How many may hold the key at once, or a callable of the task's arguments that says so.
    lock_limit: int | Callable[..., int] = 1
    #: Calls on one key start in the order sent, and a retry keeps its place.
    lock_ordered: bool = False
    #: `"until_start"` or `"until_done"`: an equal call gets the pending call's result.
    lock_unique: Unique | None = None
    #: What makes two calls equal, in the forms of `lock_key`. By default, all arguments.
    lock_unique_key: KeyForm | None = None
    #: Of a burst of equal calls run only the last, after this much quiet.
    lock_debounce: Duration | None = None
    #: A burst that never pauses still runs this often.
    lock_debounce_max: Duration | None = None
    #: At least this long between starts on a key.
    lock_cooldown: Duration | None = None
    #: `"interrupt"` raises `LockLost` in a body that loses its lease. `"continue"` only reports.
    lock_lost: Lost = "interrupt"

    _singleton = False
    _tracks_started = False
    #: Set once its key has been seen to depend on what `task_prerun` does, as a tenant's may.
    _keys_need_prerun = False

    # Celery calls these two hooks, and so `hooks`' wrappers, only if the class overrides them.
    def before_start(self, task_id: str, args: Any, kwargs: Any) -> None:
        """Run under the lock, before the body. Not called for an attempt that must wait."""
        super().before_start(task_id, args, kwargs)

    def after_return(self, *args: Any, **kwargs: Any) -> None:
        """Run under the lock, after the result is stored."""
        super().after_return(*args, **kwargs)

    @functools.cached_property
    def _options(self) -> Options:
        serializers = {self.serializer, *self.app.conf.accept_content}
        pickled = bool(serializers & {"pickle", "application/x-python-serialize"})
        return Options.of(type(self), self, pickled=pickled)

    @functools.cached_property
    def _has_prelude(self) -> bool:
        """Whether code of the user's sees the arguments between the lock and `run`."""
        own = {vars(base).get("before_start") for base in type(self).__mro__}
        usual = {None, Task.before_start, DeclaredTask.before_start}
        return type(self).__call__ is not Task.__call__ or not own <= usual

    @functools.cached_property
    def _leads(self) -> deque[float]:
        """The seconds that its latest messages here have taken from their grant to their body."""
        return deque(maxlen=9)

    @functools.cached_property
    def _context(self) -> Context:
        return Context.of(self.app)
