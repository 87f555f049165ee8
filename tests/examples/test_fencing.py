import re
import sqlite3
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from threading import Event
from types import SimpleNamespace

import pytest
from celery import Celery

from celery_redlock import LockedTask, LockLost, current_lease, testing

from ..support.processes import ROOT
from ..support.waiting import need
from .pages import code_in
from .programs import Program


@pytest.fixture
def story(tmp_path):
    def story(*options):
        need("redis-server")
        with Program(tmp_path, sys.executable, ROOT / "examples/fencing.py", *options) as program:
            assert program.exit_code() == 0, program.logs()
            return program.logs()

    return story


def test_the_database_refuses_a_paused_holders_write(story):
    told = story()
    first, second = map(int, re.findall(r"reads 100 with token (\d+)", told))
    assert first < second
    assert told.index("B writes 120: accepted") < told.index("A writes 101: refused")
    assert "A learns: The lock on 'account' was lost" in told
    assert "The balance is 120" in told


def test_without_tokens_the_stale_write_lands(story):
    told = story("--unfenced")
    assert told.index("B writes 120: accepted") < told.index("A writes 101: accepted")
    assert "The balance is 101" in told


@pytest.mark.parametrize("stamped", [True, False], ids=["recipe", "control"])
def test_the_pages_recipe_loses_no_update_to_a_write_after_its_read(steady, tmp_path, stamped):
    recipe = code_in("fence-writes")[-1]
    if not stamped:  # the token is compared and stored only in the write
        recipe = recipe.replace("fence < ?", "fence < ? AND 0").replace(
            "balance = ? WHERE id = ? AND fence = ?",
            "balance = ?1, fence = ?3 WHERE id = ?2 AND fence <= ?3",
        )
    # Both read, and then they write in the order in which they held the lock.
    has_read, may_write = {100: Event(), 1: Event()}, {100: Event(), 1: Event()}

    def execute(statement, values=()):
        if "SET balance" in statement:
            has_read[values[0]].set()
            assert may_write[values[0]].wait(60)
        with closing(sqlite3.connect(tmp_path / "bank", isolation_level=None)) as db:
            cursor = db.execute(statement, values)
            row = cursor.fetchone()
            return SimpleNamespace(rowcount=cursor.rowcount, fetchone=lambda: row)

    app = Celery(set_as_current=False)
    page = {
        "__name__": "page",
        # As in a paused machine, nothing stops the stale holder.
        "app": SimpleNamespace(task=lambda **o: app.task(shared=False, lock_lost="continue", **o)),
        "database": SimpleNamespace(execute=execute),
        **{each.__name__: each for each in (LockedTask, LockLost, current_lease)},
    }
    exec(recipe, page)
    execute("CREATE TABLE accounts AS SELECT 7 AS id, 0 AS balance, 0 AS fence")
    deposit = app.tasks["page.deposit"]
    with testing.isolated(app, steady[0].url, ttl=3), ThreadPoolExecutor() as pool:
        calls = {100: pool.submit(deposit, 7, 100)}
        assert has_read[100].wait(30)
        testing.lose(deposit, 7, 100)
        calls[1] = pool.submit(deposit, 7, 1)
        assert has_read[1].wait(30)
        accepted = 0
        for amount, call in calls.items():
            may_write[amount].set()
            accepted += 0 if isinstance(call.exception(30), LockLost) else amount
    (balance,) = execute("SELECT balance FROM accounts").fetchone()
    assert (balance, accepted) == ((1, 1) if stamped else (1, 101))
