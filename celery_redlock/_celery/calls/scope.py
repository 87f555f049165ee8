"""Whose call it is and where it goes. Calls stand in for each other only within one scope."""

import functools
import json
import sys
import uuid
from collections.abc import Callable, Mapping, Sequence
from hashlib import sha256
from typing import Any, NamedTuple

from celery import Celery
from kombu.utils.imports import symbol_by_name

from ..._base.errors import ConfigurationError
from ..._base.threads import log
from ..config import setting

#: The header in which tenant-schemas-celery names a call's tenant.
_SCHEMA_HEADER = "_schema_name"
_ROUTING_OPTIONS = ("queue", "exchange", "routing_key", "exchange_type", "priority")
_REDIS = ("redis", "rediss", "sentinel")
_USUAL_ADDRESS = ("", "celery")


def address_of(exchange: Any, routing_key: str | None) -> tuple[str, str]:
    """Give the `Route.address` of a message that is being published."""
    return getattr(exchange, "name", exchange) or "", routing_key or ""


class Route(NamedTuple):
    """Where a message goes."""

    #: The exchange and the routing key, as a worker sees them.
    address: tuple[str, str]
    priority: int
    #: The options that send it there, whatever a router says when it is asked again.
    options: Mapping[str, Any] = {}

    @classmethod
    def of_delivery(cls, info: Mapping[str, Any]) -> Route:
        """Say where a worker's message was sent."""
        return cls((info["exchange"] or "", info["routing_key"]), info["priority"] or 0)

    @classmethod
    def of_call(
        cls, task: Any, args: Sequence[Any], kwargs: Mapping[str, Any], options: Mapping[str, Any]
    ) -> Route:
        """Say where `apply_async` would send a call."""
        app = task.app
        given = {name: getattr(task, name, None) for name in _ROUTING_OPTIONS} | dict(options)
        found = app.amqp.router.route(given, task.name, args, kwargs, task)
        queue, exchange, key, kind, priority = map(found.get, _ROUTING_OPTIONS)
        queue = queue or app.amqp.default_queue
        if (not exchange or not key) and (kind or queue.exchange.type) == "direct":
            exchange, key = "", queue.name
        elif exchange is None:
            exchange, key = queue.exchange, key or queue.routing_key
        if priority is None and (parent := app.current_worker_task):
            if app.conf.task_inherit_parent_priority:
                priority = parent.request.delivery_info.get("priority")
        chosen = {name: found[name] for name in _ROUTING_OPTIONS if found.get(name) is not None}
        return cls((getattr(exchange, "name", exchange), key), priority or 0, chosen)


class Scopes:
    """Names the scopes of one app."""

    def __init__(self, app: Celery) -> None:
        self._tenant = _tenant_callable(setting(app, "redlock_scope"))
        self.has_tenants = self._tenant is not None
        broker = app.connection_for_write()
        #: On the broker's own Redis, a queue's name tells apps apart. Other nodes may serve many.
        self._broker: tuple[Any, ...] = ()
        if setting(app, "redlock_nodes") is not None or broker.transport_cls not in _REDIS:
            prefix = broker.transport_options.get("global_keyprefix")
            database = str(broker.virtual_host or "").strip("/")
            self._broker = (app.main, broker.hostname, broker.port, database, prefix)

    def tenant(self, headers: Mapping[str, Any] | None) -> str | None:
        """Name the tenant of a call that is sent from here: "" for none, None if unknown."""
        try:
            own = self._tenant() if self._tenant else None
        except Exception as error:  # noqa: BLE001  # the call is sent, and gives way to no other
            log.warning("redlock_scope raised %s; the call's tenant is unknown", type(error))
            return None
        if not isinstance(own, str | int | uuid.UUID | None):  # two objects may print alike
            raise ConfigurationError(
                "redlock_scope must return a string, an int, a UUID or None, "
                f"not {type(own).__name__}"
            )
        schema = (headers or {}).get(_SCHEMA_HEADER)
        if schema is None and ("django_tenants" in sys.modules or "tenant_schemas" in sys.modules):
            schema = getattr(sys.modules["django.db"].connection, "schema_name", None)
        return "" if own is None and schema is None else _digest(str(own), str(schema))

    def tenant_of_message(self, headers: Mapping[str, Any] | None) -> str | None:
        """Do the same in a worker, for a message whose sender did not say."""
        return None if self._tenant else self.tenant(headers)

    def name(self, tenant: str, address: tuple[str, str], priority: int = 0) -> str:
        """Name a scope. The usual one has the empty name."""
        if not (tenant or priority or self._broker) and address == _USUAL_ADDRESS:
            return ""
        return _digest(tenant, address, str(priority), self._broker)


@functools.lru_cache(maxsize=1024)
def _digest(*parts: Any) -> str:
    return sha256(json.dumps(parts, default=str).encode()).hexdigest()[:16]


def _tenant_callable(given: Any) -> Callable[[], object] | None:
    try:
        found = symbol_by_name(given.strip()) if isinstance(given, str) else given
    except (ImportError, AttributeError, ValueError) as error:
        raise ConfigurationError(f"redlock_scope cannot be imported: {error}") from None
    if found is not None and not callable(found):
        raise ConfigurationError(
            f"redlock_scope must be a function that names the current tenant; got {given!r}"
        )
    return found  # type: ignore[no-any-return]
