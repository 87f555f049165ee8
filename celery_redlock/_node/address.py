"""Where a node is, and how to sign in to it."""

import inspect
import pkgutil
import re
import ssl
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import redis
from redis.connection import AbstractConnection, parse_url

from .._base.errors import ConfigurationError
from .._base.values import refuse_unknown

type Endpoint = tuple[str, int]

# Our scheme: the kind of node, and the scheme by which redis-py reads the rest.
_SCHEMES = {
    "redis": ("server", "redis"),
    "rediss": ("server", "rediss"),
    "unix": ("server", "unix"),
    "socket": ("server", "unix"),
    "redis+socket": ("server", "unix"),
    "sentinel": ("sentinel", "redis"),
    "sentinels": ("sentinel", "rediss"),
    "redis+cluster": ("cluster", "redis"),
    "rediss+cluster": ("cluster", "rediss"),
    "memory": ("memory", "redis"),
}
_TLS_OPTIONS = {
    name for name in inspect.signature(redis.SSLConnection.__init__).parameters if "ssl_" in name
}
_OPTIONS = {"db", "username", "password", "credential_provider", "client_name", *_TLS_OPTIONS}
_SENTINEL_OPTIONS = {"master_name", "sentinel_kwargs"}
# A URL shared with other clients may tune their timeouts, retries, pools and decoding.
# The lock sets its own: a driver's retry or a missing timeout would break its timing.
_IGNORED = {
    *inspect.signature(AbstractConnection.__init__).parameters,
    *inspect.signature(redis.Redis.__init__).parameters,
    "timeout",
} - _OPTIONS


@dataclass(frozen=True)
class Address:
    """One vote: a "server", a "sentinel" service, a "cluster", or "memory" for tests."""

    kind: str
    #: The server, the sentinels or the cluster's seeds. A Unix socket is `(path, 0)`.
    endpoints: tuple[Endpoint, ...]
    tls: bool
    options: dict[str, Any] = field(repr=False, hash=False)
    service: str = ""
    sentinel_options: dict[str, Any] = field(default_factory=dict, repr=False, hash=False)
    #: The rest of a broker's failover list. They count only as further names of this server.
    fallbacks: tuple[Address, ...] = ()

    def __str__(self) -> str:
        if self.kind == "memory":
            return f"memory://{self.endpoints[0][0]}"
        places = ",".join(f"{host}:{port}" if port else host for host, port in self.endpoints)
        return places if self.kind == "server" else f"{self.service or self.kind}@{places}"

    @property
    def elected(self) -> bool:
        """Whether other servers say which one is the primary."""
        return self.kind in ("sentinel", "cluster")


def parse_nodes(nodes: str | Iterable[str], options: Mapping[str, Any]) -> tuple[Address, ...]:
    """Read URLs, given as a list or as one string with commas or spaces between them."""
    texts = list(nodes) if isinstance(nodes, Iterable) and not isinstance(nodes, str) else [nodes]
    if not all(isinstance(text, str) for text in texts):
        raise ConfigurationError("Lock nodes must be URLs, such as 'redis://host:6379/0'")
    # A comma may be part of a password, so it separates only where a scheme follows.
    urls = [
        url
        for text in texts
        for url in re.split(r"(?<![;\s])[\s,]+(?=[\w+]+://)", text.strip(", \t\r\n"))
        if url
    ]
    if not urls:
        raise ConfigurationError("No lock nodes are listed; give at least one Redis URL")
    refuse_unknown("node option", options, _OPTIONS | _SENTINEL_OPTIONS | _IGNORED)
    addresses = tuple(_parse_node(url, options) for url in urls)
    _refuse_repeats(addresses)
    return addresses


def _parse_node(url: str, shared: Mapping[str, Any]) -> Address:
    parts = re.split(r"\s*;\s*(?=[\w+]+://)", url.rstrip(";"))
    schemes = {part.partition("://")[0].lower() for part in parts}
    try:
        if len(schemes) > 1 or not schemes <= _SCHEMES.keys():
            raise ConfigurationError(f"it must start with one of {'://, '.join(_SCHEMES)}://")
        kind, scheme = _SCHEMES[schemes.pop()]
        if kind == "server" and len(parts) > 1:
            raise ConfigurationError(
                "servers joined by ';' are alternatives, and each would grant the same lock; "
                "list independent nodes in redlock_nodes, separated by commas"
            )
        options, endpoints = dict(shared), []
        for part in parts:
            endpoint, given = _parse_part(f"{scheme}://{part.partition('://')[2]}", kind)
            endpoints.append(endpoint)
            options.update(given)
        service, sentinel_options = options.get("master_name"), options.get("sentinel_kwargs")
        if kind == "sentinel" and not service:
            raise ConfigurationError("name the Sentinel service with ?master_name=")
        if kind == "cluster" and options.get("db"):
            raise ConfigurationError("a Cluster has only database 0")
        tls = scheme == "rediss" or (scheme == "redis" and options.get("ssl") is True)
        return Address(
            kind,
            tuple(dict.fromkeys(endpoints)),
            tls,
            _connection_options(options, tls),
            str(service) if kind == "sentinel" else "",
            dict(sentinel_options or {}),
        )
    except ConfigurationError as error:
        raise ConfigurationError(f"Bad lock node URL {_masked(url)!r}: {error}") from None


def _parse_part(url: str, kind: str) -> tuple[Endpoint, dict[str, Any]]:
    try:
        given: dict[str, Any] = parse_url(url)
        given["db"] = int(given.pop("virtual_host", given.get("db", 0)))
    except ValueError:
        # The parser's own message would quote what it took for a port: often half a password.
        raise ConfigurationError(
            "the host, the port or a query value is malformed "
            "(in a password, percent-encode / ? # and @)"
        ) from None
    given.pop("connection_class", None)
    if url.startswith("unix:"):
        endpoint = (given.pop("path", ""), 0)
    else:
        if not re.fullmatch(r"/*\d*/*", urlsplit(url).path):
            raise ConfigurationError("the path must be a database number")
        default_port = 26379 if kind == "sentinel" else 6379
        endpoint = (given.pop("host", "localhost"), given.pop("port", default_port))
    if not endpoint[0] or (endpoint[1] and re.search(r"[\s,;]", endpoint[0])):
        raise ConfigurationError("it must name one host or socket")
    if not given["db"]:
        del given["db"]
    if "ssl" in given or (url.startswith("redis:") and given.keys() & _TLS_OPTIONS):
        raise ConfigurationError("for TLS use rediss://, sentinels:// or rediss+cluster://")
    refuse_unknown("query option", given, _OPTIONS | _IGNORED | {"master_name"})
    return endpoint, given


def _connection_options(options: Mapping[str, Any], tls: bool) -> dict[str, Any]:
    usable = _OPTIONS if tls else _OPTIONS - _TLS_OPTIONS
    chosen = {name: options[name] for name in sorted(usable) if options.get(name) is not None}
    if tls and options.get("ssl_cert_reqs", ...) is None:  # redis-py reads None as CERT_NONE
        chosen["ssl_cert_reqs"] = ssl.CERT_NONE
    if isinstance(required := chosen.get("ssl_cert_reqs"), str):
        # Celery's URLs spell it CERT_REQUIRED, and redis-py's spell it required.
        name = "CERT_" + required.strip().upper().removeprefix("CERT_")
        refuse_unknown("ssl_cert_reqs", [name], ssl.VerifyMode.__members__)
        chosen["ssl_cert_reqs"] = ssl.VerifyMode[name]
    if isinstance(provider := chosen.get("credential_provider"), str):
        try:
            chosen["credential_provider"] = pkgutil.resolve_name(provider)()
        except (ImportError, AttributeError, ValueError) as error:
            raise ConfigurationError(f"its credential_provider cannot be loaded: {error}") from None
    if provider:  # it takes their place, as in kombu; redis-py refuses both at once
        chosen.pop("username", None)
        chosen.pop("password", None)
    return chosen


def _refuse_repeats(addresses: Iterable[Address]) -> None:
    seen: set[tuple[str, str, int]] = set()
    for address in addresses:
        places = {
            (address.service, "127.0.0.1" if host == "localhost" else host.rstrip("."), port)
            for host, port in address.endpoints
        }
        if places & seen:
            raise ConfigurationError(
                f"Lock node {address} is listed twice. One server has one vote, "
                "whatever the database number; list independent servers."
            )
        seen |= places


def _masked(url: str) -> str:
    return re.sub(r"(?s)\?.*", "?***", re.sub(r"(?s)^([\w+]+://)?.*@", r"\1***@", url))
