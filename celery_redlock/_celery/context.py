"""One app's view of the lock nodes, with the keys that its tasks keep there."""

import functools
import math
import weakref
from contextlib import suppress
from hashlib import sha256
from typing import ClassVar

from celery import Celery

from .._base.clock import now, wall
from .._base.errors import ConfigurationError
from .._quorum.cancellations import Cancellations
from .._quorum.claims import Claims
from .._quorum.marks import Marks, Reading
from .._quorum.places import Places
from .calls.options import is_locked
from .calls.scope import Scopes
from .config import locker_for, setting, unique_ttl
from .header import MessageName

_DEFAULT_VISIBILITY_TIMEOUT = 3600
#: The note of a mark whose message has left another under a name of its own.
_SHARED = "+"


class Context:
    """Made at first use, after the app's settings are complete."""

    _all: ClassVar[weakref.WeakKeyDictionary[Celery, Context]] = weakref.WeakKeyDictionary()

    #: Set once the program has imported `locked`. Any app with lock nodes may then be sent one.
    has_workflows: ClassVar[bool] = False

    @classmethod
    def of(cls, app: Celery) -> Context:
        """Return the app's context."""
        return cls._all.get(app) or cls._all.setdefault(app, cls(app))

    @classmethod
    def in_use(cls, app: Celery) -> Context | None:
        """Return the app's context, unless this process has no use for locks."""
        return cls._all.get(app)

    @classmethod
    def is_wanted(cls, app: Celery) -> bool:
        """Say whether the app shows any sign of using locks."""
        if cls.has_workflows:
            with suppress(ConfigurationError):
                return bool(locker_for(app))
        return (
            app in cls._all
            or setting(app, "redlock_nodes") is not None
            or any(map(is_locked, app.tasks.values()))
        )

    def __init__(self, app: Celery) -> None:
        self._app, self.locker = weakref.ref(app), locker_for(app)
        self.key = self.locker.quorum.key
        self.claims = Claims(self.locker.quorum)
        self.cancellations = Cancellations(self.locker.quorum)
        self.scopes = Scopes(app)
        self.marks, self.unique_ttl = Marks(self.locker.quorum), unique_ttl(app)
        self.places = Places(self.locker.quorum, idle=self.unique_ttl)
        transport = app.conf.broker_transport_options or {}
        self.visibility_timeout = float(
            transport.get("visibility_timeout") or _DEFAULT_VISIBILITY_TIMEOUT
        )
        #: For how long a message that nothing is known of may still come.
        self.longest_in_queue = self.visibility_timeout + self.unique_ttl

    @property
    def app(self) -> Celery:
        """The app, which its context must not keep alive."""
        return self._app()

    @functools.cached_property
    def transport(self) -> str:
        """The kind of broker."""
        return str(self.app.connection_for_write().transport.driver_type)

    @functools.cached_property
    def origin(self) -> list[str]:
        """Digests of the app's name and its broker, as its settings spell that."""
        broker = self.app.connection_for_write()
        prefix = filter(None, [broker.transport_options.get("global_keyprefix")])
        facts = self.app.main, (broker.hostname, broker.port, broker.virtual_host, *prefix)
        return [sha256(repr(fact).encode()).hexdigest()[:8] for fact in facts]

    def mark_done(self, message: MessageName, wait: bool = False) -> None:
        """Record that a message has run, for as long as a copy of it could still come."""
        lasts = self.longest_in_queue
        if message.shared:
            self.marks.write(self.key("done", message.shared), _SHARED, lasts)
        self.marks.write(self.key("done", message.own), "", lasts, wait=wait)

    def progress(
        self, message: MessageName, spare: float, timeout: float = math.inf, until: float = math.inf
    ) -> str:
        """Say whether some copy of a message is "done" or "running", or else "".

        Each read can `spare` so many seconds for a slow minority, `until` that moment at most.
        """

        def read(*keys: bytes) -> Reading:
            left = min(spare, until - now())
            return self.marks.read(*keys, timeout=timeout, lasts=self.longest_in_queue, spare=left)

        keys = self.key("done", message.own), self.key("message", message.widest)
        reading = read(*keys)
        if message.shared and not reading.marks:
            shared = read(self.key("done", message.shared))
            # By ages, since the nodes' clocks need not agree with this one.
            since = shared.fresh_stamp - (wall() - message.since) * 1e6 if message.since else 0
            if any(note != _SHARED and stamp > since for stamp, note in shared.marks):
                return "done"
        return "done" if reading.marks else "running" if reading.held else ""
