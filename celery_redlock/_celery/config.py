"""Reading an app's `redlock_*` settings. This module does not import Celery."""

import functools
import os
import weakref
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from .._base.errors import ConfigurationError
from .._base.values import refuse_unknown, seconds
from .._lease.locker import Locker
from .._node.settings import Settings

if TYPE_CHECKING:
    from celery import Celery

_LOCK_SETTINGS = ("nodes", "ttl", "prefix", "restart_guard", "node_timeout", "node_options")
_SETTINGS = [f"redlock_{name}" for name in (*_LOCK_SETTINGS, "unique_ttl", "scope")]
_EAGER = "task_always_eager"
_REDIS_SCHEMES = ("redis://", "rediss://", "redis+socket://", "sentinel://")

_lockers: "weakref.WeakKeyDictionary[Celery, Locker]" = weakref.WeakKeyDictionary()


def locker_for(app: "Celery") -> Locker:
    """Return the locker of the app's tasks. The settings are read once, at first use."""
    try:
        return _lockers[app]
    except KeyError:
        return _lockers.setdefault(app, Locker.of(_settings(app)))


def unique_ttl(app: "Celery") -> float:
    """Say how long a queued call keeps equal ones out, beyond its countdown."""
    value = setting(app, "redlock_unique_ttl")
    return seconds("redlock_unique_ttl", 600 if value is None else value, least=0.1)


def setting(app: "Celery", name: str) -> Any:
    """Read a setting, also as spelt in capitals or under a namespace such as Django's."""
    value = app.conf.get(name)
    return app.conf.get(name.upper()) if value is None else value


def is_eager(app: "Celery") -> bool:
    """Read `task_always_eager`, which users change at any time, quickly.

    Celery's lookup raises an exception for each place where a setting is absent, which would be
    a tenth of the cost of a duplicate. So it is asked only if some place says yes.
    """
    if not app.configured:  # the first read loads the settings, and gives them their `maps`
        return bool(app.conf[_EAGER])
    spellings = _spellings_of_eager(app.namespace)
    for place in app.conf.maps:
        for spelling in spellings:
            if place.get(spelling):
                return bool(app.conf[_EAGER])
    return False


@functools.cache
def _spellings_of_eager(namespace: str | None) -> set[str]:
    spellings = {_EAGER, "CELERY_ALWAYS_EAGER"}
    if namespace:
        spaced = f"{namespace.rstrip('_')}_{_EAGER}"
        spellings.add(spaced.upper() if namespace.isupper() else spaced.lower())
    return spellings


def _settings(app: "Celery") -> Settings:
    namespace = f"{app.namespace or ''}_".lower()
    names = (str(name).lower().removeprefix(namespace) for name in app.conf)
    refuse_unknown("setting", (name for name in names if name.startswith("redlock_")), _SETTINGS)
    unique_ttl(app)
    given = {
        name: value
        for name in _LOCK_SETTINGS
        if (value := setting(app, f"redlock_{name}")) is not None
    }
    key_prefix = ""
    if "nodes" not in given:
        given["nodes"], options, key_prefix = _default_node(app)
        if isinstance(extra := given.setdefault("node_options", {}), Mapping):
            given["node_options"] = {**options, **extra}
    try:
        settings = Settings.parse(**given)
        if key_prefix:
            settings = Settings.parse(**{**given, "prefix": key_prefix + settings.prefix})
    except ConfigurationError as error:
        message = str(error)
        named = message.split(maxsplit=1)[0] in _LOCK_SETTINGS
        raise ConfigurationError(f"redlock_{message}" if named else message) from None
    return settings


def _default_node(app: "Celery") -> tuple[str, dict[str, Any], str]:
    """Return the URL, connection options and key prefix of the broker's or backend's Redis."""
    conf = app.conf
    broker = conf.broker_write_url or ""
    broker = ";".join(broker) if isinstance(broker, list | tuple) else str(broker)
    backend = app.backend_cls or conf.result_backend
    options: dict[str, Any] = {}
    if broker.strip().startswith(_REDIS_SCHEMES):
        url, tls, transport = broker, conf.broker_use_ssl, conf.broker_transport_options
        options = {"username": conf.broker_user, "password": conf.broker_password}
        provider = (transport or {}).get("credential_provider")
    elif isinstance(backend, str) and backend.strip().startswith(_REDIS_SCHEMES):
        url, tls = backend, conf.redis_backend_use_ssl
        transport = conf.result_backend_transport_options
        options = {"username": conf.redis_username, "password": conf.redis_password}
        provider = conf.get("redis_backend_credential_provider")
        if url.strip() == "redis://":
            url = f"redis://{conf.redis_host or 'localhost'}:{conf.redis_port or 6379}"
            options["db"] = conf.redis_db
    else:
        raise ConfigurationError(
            "Locks need Redis, and neither the broker nor the result backend is Redis. "
            "Set redlock_nodes, for example to 'redis://localhost:6379/0'."
        )
    transport = transport or {}
    if isinstance(tls, Mapping) and tls:
        options.update(tls, ssl=True)
    options["credential_provider"] = provider
    options.update({name: transport.get(name) for name in ("master_name", "sentinel_kwargs")})
    return url, options, os.fsdecode(transport.get("global_keyprefix") or "")
