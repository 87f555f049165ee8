"""The arguments of `celery redlock`. Every `celery` command imports this, so it loads no more."""

import functools
import importlib
import os
from contextlib import suppress
from typing import Any

import click
from celery.bin.base import handle_preload_options
from celery.bin.control import control
from celery.bin.purge import purge as celery_purge

from .._base.errors import RedlockError

_json = click.option("--json", "as_json", is_flag=True, help="Print JSON instead of tables.")
_interval = click.option(
    "--interval",
    type=click.FloatRange(0.1, 3600),
    default=2.0,
    show_default=True,
    help="Seconds between looks.",
)
_yes = click.option("--yes", "-y", is_flag=True, help="Do not ask first.")


def _run(command: str, **options: Any) -> None:
    context = click.get_current_context()
    commands = importlib.import_module(".commands", __name__)
    context.exit(commands.run(context.obj, command, **options))


@click.group(name="redlock")
@click.pass_context
@handle_preload_options  # type: ignore[untyped-decorator]
def redlock(_context: click.Context, **_preload_options: Any) -> None:
    """Look at and release the locks of celery_redlock.

    Exit codes: 0 yes or done, 1 no or nothing done, 2 bad usage, 69 no quorum, 78 bad set-up.
    """


@redlock.command(name="list")
@click.argument("pattern", default="*")
@click.option(
    "--limit",
    type=click.IntRange(min=1),
    help="The most keys, and the most claims, to print.  [default: 100; with --json, all]",
)
@_json
def list_(**options: Any) -> None:
    """List the keys in use, and the claims.

    In PATTERN, * stands for any text and every other character for itself.
    """
    _run("list", **options)


@redlock.command()
@click.argument("key")
@_json
def show(**options: Any) -> None:
    """Show who holds KEY, or what the task with this id waits for. Exits with 1 if neither."""
    _run("show", **options)


@redlock.command()
@_interval
@click.option("--once", is_flag=True, help="Look once, as with --json or without a terminal.")
@_json
def top(**options: Any) -> None:
    """Watch contended keys, long holders and the nodes."""
    _run("top", **options)


@redlock.command()
@click.argument("key", required=False)
@click.option("--claims", metavar="PATTERN", help="Clear matching claims.")
@click.option("--wait", is_flag=True, help="Return only when the holders are gone.")
@_yes
@_json
def release(**options: Any) -> None:
    """Tell the holders of KEY to stop, or clear claims.

    The key opens only when they have stopped or their leases have run out.
    """
    if options["key"] is None and options["claims"] is None:
        raise click.UsageError("Give a KEY, or --claims PATTERN.")
    _run("release", **options)


@redlock.command()
@_json
def doctor(**options: Any) -> None:
    """Check the nodes, the settings and the locked tasks."""
    _run("doctor", **options)


@redlock.command()
@click.argument("pattern")
@_yes
@_json
def purge(**options: Any) -> None:
    """End the calls that wait for the keys that match PATTERN, as revoked."""
    _run("purge", **options)


@redlock.command()
@_json
def requeue(**options: Any) -> None:
    """Move all waiting calls back to their queues, as before a downgrade."""
    _run("requeue", **options)


@redlock.command()
@click.argument("key")
@click.option(
    "--for", "duration", metavar="DURATION", help="Such as 90 or 5m.  [default: until resumed]"
)
@_json
def pause(**options: Any) -> None:
    """Start nothing on KEY. Its running holders finish."""
    _run("pause", **options)


@redlock.command()
@click.argument("key")
@_json
def resume(**options: Any) -> None:
    """End the pause of KEY. Exits with 1 if it has none."""
    _run("resume", **options)


@redlock.command()
@click.argument("key")
@_yes
@_json
def skip(**options: Any) -> None:
    """Let the ordered calls of KEY go past the first."""
    _run("skip", **options)


@redlock.command()
@click.option("--host", default="127.0.0.1", show_default=True, help="The address to listen on.")
@click.option(
    "--port", type=click.IntRange(0, 65535), default=5556, show_default=True, help="0 picks one."
)
@click.option(
    "--allow-host",
    "hosts",
    metavar="NAME",
    multiple=True,
    help="A host name to answer to, besides localhost and IP addresses. May be repeated.",
)
@_interval
@click.pass_context
def web(context: click.Context, /, **options: Any) -> None:
    """Serve a read-only page of locks and backlogs, and /metrics for Prometheus."""
    named = context.find_root().params.get("app")
    try:
        server = importlib.import_module("..web.server", __name__)
        server.serve(context.obj.app, app_name=named if isinstance(named, str) else None, **options)
    except (ImportError, RedlockError) as error:
        click.echo(f"Error: {error}", err=True)
        context.exit(os.EX_CONFIG)


def _after_purge(run: Any, **options: Any) -> None:
    """Have `celery purge` also purge the backlogs, and tell the lock nodes."""
    run(**options)
    app = click.get_current_context().obj.app
    queues = {*(options["queues"] or app.amqp.queues)} - {*(options["exclude_queues"] or ())}
    try:
        count = _control().purge(app, queues)
    except RedlockError as error:
        raise click.ClickException(str(error)) from None
    if count:
        click.echo(f"Purged {count} more that waited for locks.")


def _before_control(run: Any, **options: Any) -> None:
    """Have `celery control revoke` tell the lock nodes. It imports no task that would see to it."""
    _control().follow()
    with suppress(RedlockError):
        _control().Context.of(click.get_current_context().obj.app)
    run(**options)


def _control() -> Any:
    return importlib.import_module(".._celery.control", __name__)


celery_purge.callback = functools.partial(_after_purge, celery_purge.callback)
control.callback = functools.partial(_before_control, control.callback)
