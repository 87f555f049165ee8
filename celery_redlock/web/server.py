"""`celery redlock web`: the app on a server of its own."""

import ipaddress
import logging
import math
import socket
from collections.abc import Sequence

import click
from celery import Celery
from waitress.server import create_server

from .._base.errors import ConfigurationError
from .._base.threads import log
from .._celery.config import locker_for
from .app import create_app


def serve(
    app: Celery, host: str, port: int, hosts: Sequence[str], interval: float, app_name: str | None
) -> None:
    """Serve until Ctrl-C."""
    locker_for(app)  # bad settings end the command; an outage does not
    web = create_app(app, hosts=[*hosts, host], interval=interval, app_name=app_name)
    with _listen(host, port) as listener:
        log.setLevel(logging.ERROR)  # the page shows what is down
        logging.getLogger("waitress.queue").setLevel(logging.ERROR)  # it warns of any two at once
        watch = web.extensions["redlock"]()
        watch.idle_after = math.inf  # the chart covers the time before anyone looked
        watch.latest(0)
        address, port = listener.getsockname()[:2]
        url = f"http://[{address}]:{port}/" if ":" in address else f"http://{address}:{port}/"
        click.echo(f"Serving {url} and {url}metrics until Ctrl-C.")
        if not ipaddress.ip_address(address).is_loopback:
            click.echo("It has no login: whoever can reach it sees keys and task names.", err=True)
        create_server(web, sockets=[listener], threads=8).run()


def _listen(host: str, port: int) -> socket.socket:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return socket.create_server((host, port), family=family)
    except OSError as error:
        raise ConfigurationError(f"Cannot listen on {host}, port {port}: {error}") from None
