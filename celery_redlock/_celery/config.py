"""Reading an app's `redlock_*` settings. This module does not import Celery."""

import os
import re
import ssl
import weakref
from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from .._base.errors import ConfigurationError
from .._base.values import refuse_unknown, seconds
from .._lease.locker import Locker
from .._node.settings import Settings

if TYPE_CHECKING:
    from celery import Celery

_LOCK_SETTINGS = ("nodes", "ttl", "prefix", "restart_guard", "node_timeout", "node_options")
_SETTINGS = [f"redlock_{name}" for name in (*_LOCK_SETTINGS, "unique_ttl", "scope")]
_REDIS_SCHEMES = ("redis://", "rediss://", "redis+socket://", "sentinel://")
#: What a broker's URL may say that means nothing to kombu's Redis transport.
_AMQP_OPTIONS = ("connect_timeout=", "heartbeat=", "insist=", "login_method=")

#: A URL, and the connection options that go with it.
type _Name = tuple[str, dict[str, Any]]

_lockers: weakref.WeakKeyDictionary[Celery, Locker] = weakref.WeakKeyDictionary()


def locker_for(app: Celery) -> Locker:
    """Return the locker of the app's tasks. The settings are read once, at first use."""
    try:
        return _lockers[app]
    except KeyError:
        return _lockers.setdefault(app, Locker.of(_settings(app)))


def unique_ttl(app: Celery) -> float:
    """Say how long a queued call keeps equal ones out, beyond its countdown."""
    value = setting(app, "redlock_unique_ttl")
    return seconds("redlock_unique_ttl", 600 if value is None else value, least=0.1)


def setting(app: Celery, name: str) -> Any:
    """Read a setting, also as spelt in capitals or under a namespace such as Django's."""
    value = app.conf.get(name)
    return app.conf.get(name.upper()) if value is None else value


def _settings(app: Celery) -> Settings:
    namespace = f"{app.namespace or ''}_".lower()
    names = (str(name).lower().removeprefix(namespace) for name in app.conf)
    refuse_unknown("setting", (name for name in names if name.startswith("redlock_")), _SETTINGS)
    unique_ttl(app)
    given = {
        name: value
        for name in _LOCK_SETTINGS
        if (value := setting(app, f"redlock_{name}")) is not None
    }
    try:
        settings = Settings.parse(**given) if "nodes" in given else _with_default_node(app, given)
    except ConfigurationError as error:
        message = str(error)
        named = message.split(maxsplit=1)[0] in _LOCK_SETTINGS
        raise ConfigurationError(f"redlock_{message}" if named else message) from None
    return settings


def _with_default_node(app: Celery, given: dict[str, Any]) -> Settings:
    """Take the broker's Redis as the only node, or else the result backend's."""
    names, transport = _broker_names(app.conf), app.conf.broker_transport_options or {}
    if not names:
        names, transport = _backend_names(app), app.conf.result_backend_transport_options or {}
    if not names:
        raise ConfigurationError(
            "Locks need Redis, and neither the broker nor the result backend is Redis. "
            "Set redlock_nodes, for example to 'redis://localhost:6379/0'."
        )
    shared = {name: transport.get(name) for name in ("master_name", "sentinel_kwargs")}
    extra = given.pop("node_options", {})
    settings, *others = (
        Settings.parse(
            url,
            node_options={**options, **shared, **extra} if isinstance(extra, Mapping) else extra,
            **given,
        )
        for url, options in names
    )
    (node,) = settings.nodes
    # Whatever database the other names give, the locks are in that of the first.
    database = {"db": node.options.get("db", 0)}
    fallbacks = tuple(
        replace(other, options=other.options | database)
        for each in others
        for other in each.nodes
        if other.kind == node.kind == "server"
    )
    prefix = os.fsdecode(transport.get("global_keyprefix") or "") + settings.prefix
    prefix = Settings.parse("memory://", prefix=prefix).prefix
    return replace(settings, nodes=(replace(node, fallbacks=fallbacks),), prefix=prefix)


def _broker_names(conf: Any) -> list[_Name]:
    """Read each URL of the broker's failover list. There are none unless the broker is Redis."""
    listed = conf.broker_write_url or ""
    text = str(listed) if not isinstance(listed, list | tuple) else ";".join(listed)
    urls = [url.strip() for url in text.split(";") if url.strip()] or [""]
    scheme = urls[0].partition("://")[0] if "://" in urls[0] else conf.broker_transport
    urls = [url if "://" in url else f"{scheme}://{url}" for url in urls]
    if not _is_redis(urls[0]):
        return []
    names = [_as_kombu_reads(url, conf) for url in urls if _is_redis(url)]
    if urls[0].lower().startswith("sentinel"):  # one service, signed in to as the first URL says
        first, options = names[0]
        scheme = first.partition("://")[0]
        return [(";".join(f"{scheme}://{url.partition('://')[2]}" for url, _ in names), options)]
    return names


def _as_kombu_reads(url: str, conf: Any) -> _Name:
    """Spell out what kombu takes a broker's URL to mean."""
    scheme, _, rest = url.partition("://")
    place, _, query = rest.partition("?")
    pairs = [pair for pair in query.split("&") if pair and not pair.startswith(_AMQP_OPTIONS)]
    scheme, tls = scheme.lower(), conf.broker_use_ssl
    options = {"username": conf.broker_user, "password": conf.broker_password}
    options["credential_provider"] = (conf.broker_transport_options or {}).get(
        "credential_provider"
    )
    if any(pair.startswith("ssl_") for pair in pairs):  # these take the place of `broker_use_ssl`
        scheme = {"redis": "rediss", "sentinel": "sentinels"}.get(scheme, scheme)
    elif isinstance(tls, Mapping) and tls:
        options.update(tls, ssl=True)
    elif scheme == "rediss" and not tls:
        options["ssl_cert_reqs"] = ssl.CERT_NONE  # kombu warns of this
    if conf.broker_port and scheme != "redis+socket":
        server, slash, database = place.partition("/")
        if not re.search(r":\d+$", server):
            place = f"{server}:{conf.broker_port}{slash}{database}"
    return f"{scheme}://{place}?{'&'.join(pairs)}".removesuffix("?"), options


def _backend_names(app: Celery) -> list[_Name]:
    conf, url = app.conf, app.backend_cls or app.conf.result_backend
    if not (isinstance(url, str) and _is_redis(url)):
        return []
    options = {"username": conf.redis_username, "password": conf.redis_password}
    options["credential_provider"] = conf.get("redis_backend_credential_provider")
    if url.strip() == "redis://":
        url = f"redis://{conf.redis_host or 'localhost'}:{conf.redis_port or 6379}"
        options["db"] = conf.redis_db
    if isinstance(tls := conf.redis_backend_use_ssl, Mapping) and tls:
        options.update(tls, ssl=True)
    return [(url, options)]


def _is_redis(url: str) -> bool:
    return url.strip().lower().startswith(_REDIS_SCHEMES)
