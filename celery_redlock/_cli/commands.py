"""What each command does. Each returns its exit code."""

import heapq
import json
import logging
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice
from typing import Any

import click
from rich.console import Console, RenderableType
from rich.live import Live

from .._base.clock import now
from .._base.errors import ConfigurationError, LockUnavailable, RedlockError
from .._base.threads import log
from .._celery.config import locker_for
from .._redlock import Redlock
from ..inspect import Inspector
from . import views

_YES, _NO = 0, 1
_LISTED, _TOP = 100, 10
_PIPE_WIDTH = 10_000  # a row stays on one line, for grep


def run(celery: Any, command: str, *, as_json: bool, **options: Any) -> int:
    """Run a command, given Celery's command-line context."""
    commands = Commands(celery.app, as_json=as_json, no_color=celery.no_color)
    try:
        code: int = getattr(commands, command)(**options)
    except RedlockError as error:
        if as_json:
            _print_json({"error": type(error).__name__, "message": str(error)})
        click.echo(f"Error: {views.visible(error)}", err=True)
        return _exit_code(error)
    return code


class Commands:
    """The commands, for one app and one kind of output."""

    def __init__(self, app: Any, *, as_json: bool, no_color: bool) -> None:
        self._app, self._inspector, self._as_json = app, Inspector(app), as_json
        self._out, self._err = (
            Console(file=file, no_color=no_color, width=None if file.isatty() else _PIPE_WIDTH)
            for file in (sys.stdout, sys.stderr)
        )

    def list(self, pattern: str, limit: int | None) -> int:
        """List keys and claims."""
        limit = limit or (None if self._as_json else _LISTED)
        keys = tuple(islice(self._inspector.keys(pattern), limit and limit + 1))
        claims = tuple(islice(self._inspector.claims(pattern), limit and limit + 1))
        more = limit is not None and max(len(keys), len(claims)) > limit
        facts = {"keys": keys[:limit], "claims": claims[:limit], "more": more}
        self._report(facts, partial(views.listing, width=self._out.width))
        return _YES

    def show(self, key: str) -> int:
        """Describe one key, or what a task waits for."""
        with suppress(LockUnavailable):  # the look-up of the key says that the broker is down
            if waiter := self._inspector.waiter(key):
                state = self._inspector.key(waiter.key)
                self._report({"waiter": waiter, "key": state}, views.waiter)
                return _YES
        state, claims = self._inspector.key(key), tuple(self._inspector.claims(key, exact=True))
        self._report({"key": state, "claims": claims}, views.one_key)
        return _YES if state.held else _NO

    def top(self, interval: float, once: bool) -> int:
        """Show the busiest keys and the nodes, until Ctrl-C."""
        if once or self._as_json or not self._out.is_terminal:
            facts, code = self._survey(_TOP)
            self._report(facts, views.top)
            return code
        log.setLevel(logging.ERROR)  # the screen shows which nodes are down
        live = Live(console=self._out, screen=True, auto_refresh=False)
        with suppress(KeyboardInterrupt), live:
            while True:
                began = now()
                rows = (self._out.height - views.TOP_FRAME - self._size) // 2
                facts, _ = self._survey(min(max(rows, 1), _TOP))
                live.update(views.top(**facts, size=self._size), refresh=True)
                time.sleep(max(interval, now() - began))  # with many keys, rest half the time
        return _YES

    def release(self, key: str | None, claims: str | None, wait: bool, yes: bool) -> int:
        """Tell a key's holders to stop, and clear claims."""
        seen = None if key is None else self._inspector.key(key)
        doomed = () if claims is None else tuple(self._inspector.claims(claims))
        held = seen if seen and seen.holders else None
        if not (held or doomed) or not (
            yes or self._confirm(views.proposal(held, doomed, self._size))
        ):
            self._report({"told": (), "cleared": (), "opens_within": None}, views.released)
            return _NO
        left = self._inspector.release(held) if held else None
        self._inspector.clear_claims(doomed)
        while wait and left and left.holders:
            time.sleep(0.05)
            left = self._inspector.release(left)  # again: a node that restarts forgets the order
        opens = left and max((holder.lease_left for holder in left.holders), default=0.0)
        facts = {"told": held.holders if held else (), "cleared": doomed, "opens_within": opens}
        self._report(facts, views.released)
        return _YES

    def purge(self, pattern: str, yes: bool) -> int:
        """End the waiters of some keys."""
        count = self._inspector.backlog(pattern)
        question = views.purging(count, pattern)
        purged = self._inspector.purge(pattern) if count and (yes or self._confirm(question)) else 0
        self._report({"purged": purged}, views.counted)
        return _YES if purged else _NO

    def requeue(self) -> int:
        """Move all waiters back to their queues."""
        self._report({"requeued": self._inspector.requeue()}, views.counted)
        return _YES

    def pause(self, key: str, duration: str | None) -> int:
        """Pause a key."""
        Redlock.for_app(self._app).pause(key, duration)
        self._report({"key": self._inspector.key(key), "claims": ()}, views.one_key)
        return _YES

    def resume(self, key: str) -> int:
        """Resume a key."""
        was_paused = Redlock.for_app(self._app).resume(key)
        self._report({"key": self._inspector.key(key), "claims": ()}, views.one_key)
        return _YES if was_paused else _NO

    def skip(self, key: str, yes: bool) -> int:
        """Skip a key's first ordered call."""
        state, skipped = self._inspector.key(key), None
        if state.first and (yes or self._confirm(views.skipping(state, self._size))):
            skipped = self._inspector.skip(key, state.first.task_id)
        self._report({"skipped": skipped}, views.skipped)
        return _YES if skipped else _NO

    def doctor(self) -> int:
        """Check the set-up."""
        report = self._inspector.doctor()
        self._report(vars(report), views.doctor)
        if not report.quorum:
            return os.EX_UNAVAILABLE
        return os.EX_CONFIG if any(f.level == "error" for f in report.findings) else _YES

    @property
    def _size(self) -> int:
        return len(locker_for(self._app).settings.nodes)

    def _survey(self, rows: int) -> tuple[dict[str, Any], int]:
        nodes = self._inspector.nodes()
        try:
            keys, error = tuple(self._inspector.keys()), None
        except RedlockError as outage:
            keys, error = (), outage
        waited_for, held = [k for k in keys if k.in_line], [k for k in keys if k.held]
        facts = {
            "held": len(held),
            "contended": heapq.nlargest(rows, waited_for, lambda k: (k.in_line, k.longest_wait)),
            "longest": heapq.nlargest(rows, held, lambda k: k.holders[0].held_for),
            "nodes": nodes,
            "outage": error and str(error),
        }
        return facts, _exit_code(error) if error else _YES

    def _confirm(self, question: RenderableType) -> bool:
        self._err.print(question)
        # Not `click.confirm`: it writes part of its prompt to standard output, before the JSON.
        click.echo("Go ahead? [y/N] ", nl=False, err=True)
        return sys.stdin.readline().strip().lower() in ("y", "yes")

    def _report(self, facts: dict[str, Any], view: Callable[..., RenderableType]) -> None:
        if self._as_json:
            _print_json(facts)
        else:
            self._out.print(view(**facts, size=self._size))


def _print_json(facts: dict[str, Any]) -> None:
    click.echo(json.dumps(facts, default=vars))


def _exit_code(error: RedlockError) -> int:
    return os.EX_CONFIG if isinstance(error, ConfigurationError) else os.EX_UNAVAILABLE
