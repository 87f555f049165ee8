"""What the page costs with very many keys."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from urllib.request import ProxyHandler, build_opener

from celery import Celery

from celery_redlock import Redlock
from celery_redlock._celery.backlog import stores
from celery_redlock._celery.backlog.entry import Entry
from celery_redlock._celery.backlog.stored import Stored
from celery_redlock._celery.context import Context

from .harness import OURS, SAME, Row, at_most, check, now, redis_servers, size, until

_VIEWS = ("", "?key=account:7", "?q=account:*7*", "?q=task-7", "metrics")


def run():
    """The page, with 100,000 held keys and a waiter for each.

    One Redis is broker and node. A browser asks for the overview, a key, a pattern, a task id and
    the metrics in turn, one every 0.5 s, which is four times as often as a real one. Each figure
    covers two whole looks and their rests.
    """
    count = size(100_000, 5000)
    with redis_servers(1) as (redis,), ExitStack() as stack:
        _fill(stack, redis.url, count)
        command = [sys.executable, "-m", "celery", "-b", redis.url, "redlock", "web", "--port=0"]
        server = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE, text=True))
        stack.callback(server.kill)
        url = server.stdout.readline().split()[1]
        until(lambda: "Busiest keys" in _fetch(url), "the first look")
        found = _gauge(url, "redlock_held_keys"), _gauge(url, 'redlock_backlog{queue="celery"}')
        check(found == (count, count), f"the page shows {found}")
        _await_look(url)
        ten, one = (_browse(url, redis, browsers) for browsers in (10, 1))
    yield Row("A page, with ten browsers", "ms", {OURS: ten["waits"]}, at_most(1000))
    yield Row("The slowest page", "ms", {OURS: [max(ten["waits"] + one["waits"])]}, at_most(1000))
    yield Row("The age of the figures, at most", "s", {OURS: ten["ages"] + one["ages"]})
    samples = {"ten browsers": [ten["commands"]], "one browser": [one["commands"]]}
    yield Row("Redis's load", "commands a look", samples, at_most(SAME, "one browser"))


def _fill(stack, url, count):
    locks = Redlock(url, ttl=3600, restart_guard=False)
    names = [f"account:{n}" for n in range(count)]
    for start in range(0, count, 100):
        stack.enter_context(locks.lock(names[start : start + 100]))
    app, message = Celery(broker=url), Stored("application/json", "utf-8", {}, {}, b"[]")
    entries = (
        Entry(f"lock:{name}", 1, 0, time.time(), "settle", f"task-{n}", [name], f"{n:012}")
        for n, name in enumerate(names)
    )
    with stores.backlogs(Context.of(app), ["celery"]) as (backlog,):
        backlog.put([(entry, message) for entry in entries])


def _browse(url, redis, browsers):
    """Start right after one look, and end right after another."""
    waits, done = [], threading.Event()

    def browser(turn):
        while not done.wait(0.5):
            began, turn = now(), turn + 1
            _fetch(url + _VIEWS[turn % len(_VIEWS)])
            waits.append((now() - began) * 1e3)

    def commands():
        return redis.client.info("stats")["total_commands_processed"]

    with ThreadPoolExecutor(browsers) as pool:
        before, running = commands(), pool.map(browser, range(browsers))
        try:
            ages = [_await_look(url) for _ in range(2)]
        finally:
            done.set()
        spent = commands() - before
        list(running)
    return {"waits": waits, "ages": ages, "commands": spent / len(ages)}


def _await_look(url):
    """Return the age that the figures had reached."""
    last = 0
    while (age := _gauge(url, "redlock_survey_age_seconds")) >= last:
        last = age
        time.sleep(0.1)
    return last


def _gauge(url, name):
    return float(_fetch(f"{url}metrics").partition(f"\n{name} ")[2].split()[0])


def _fetch(url):
    with build_opener(ProxyHandler({})).open(url, timeout=60) as reply:
        return reply.read().decode()
