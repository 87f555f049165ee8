"""What keeps other sites out: the check of the Host header, and the headers of every response."""

import ipaddress
import re
from collections.abc import Iterable

from flask import Flask, Response, request

from .._base.errors import ConfigurationError

_HOST = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+?)\.?)(?::\d+)?")
_NAME = re.compile(r"\*|[\w.-]+|\[?[0-9a-f]*:[0-9a-f]*:[0-9a-f:.]*\]?")
_REFUSAL = "This host name is not allowed. Add it with --allow-host, or to `hosts`.\n"
_HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; "
        "connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
    ),
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
}


def install(web: Flask, hosts: Iterable[str]) -> None:
    """Have the app answer only to these names, `localhost` and IP addresses."""
    names = ["localhost", *map(_checked, [hosts] if isinstance(hosts, str) else hosts)]

    @web.before_request
    def check_host() -> Response | None:
        if _is_allowed(request.headers.get("Host", ""), names):
            return None
        return Response(_REFUSAL, 400, mimetype="text/plain")

    @web.after_request
    def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        response.headers.setdefault("Cache-Control", "no-store")
        return response


def _checked(name: object) -> str:
    if not (isinstance(name, str) and _NAME.fullmatch(name.lower())):
        raise ConfigurationError(f"A host must be a name without scheme or port, not {name!r}")
    return name.lower()


def _is_allowed(header: str, names: list[str]) -> bool:
    """Another site can point its own name at this server, but cannot make an address its name."""
    if not (parts := _HOST.fullmatch(header.lower())):
        return False
    host = parts[1] or parts[2]
    try:
        ipaddress.ip_address(host)
    except ValueError:
        return any(n in ("*", host) or (n[0] == "." and f".{host}".endswith(n)) for n in names)
    return True
