import json
import sqlite3
import sys
from contextlib import closing

import pytest

from ..support.processes import ROOT
from ..support.waiting import until
from .programs import run, worker

PRELUDE = """
import json
from django.conf import settings
from django.core.management import call_command
from django.db import transaction
from redis import Redis
from celery_redlock import Redlock
from shop import celery_app
from shop.orders import place_order
from shop.tasks import refresh_statement

call_command("migrate", run_syncdb=True, verbosity=0)
broker = Redis.from_url(settings.CELERY_BROKER_URL)
with Redlock.for_app(celery_app).lock("ready", wait=30):
    seen = []
"""


@pytest.fixture
def folder(example):
    return example("django_shop")


def shell(folder, code, **env):
    """Run the code in the project, and return what it has `seen`."""
    code = f"{PRELUDE}{code}\nprint(json.dumps(seen))"
    printed = run(folder, sys.executable, "manage.py", "shell", "-c", code, **env)
    return json.loads(printed.splitlines()[-1])


def test_calls_are_sent_on_commit_and_a_burst_gives_one_run(folder, redis):
    code = """
with transaction.atomic():
    place_order("ann", 30)
    seen.append(broker.llen("celery"))
seen.append(broker.llen("celery"))
place_order("ann", 12)
seen.append(broker.llen("celery"))
"""
    assert shell(folder, code, REDIS_URL=redis.url) == [0, 1, 1]

    with (
        worker(folder, "shop", REDIS_URL=redis.url) as running,
        closing(sqlite3.connect(folder / "shop.sqlite3")) as db,
    ):
        running.says("succeeded")
        assert db.execute("SELECT customer, total FROM shop_statement").fetchall() == [("ann", 42)]


def test_a_worker_waits_for_the_commit_of_a_direct_call(folder, redis):
    code = """
import time
from celery_redlock.inspect import Inspector
from shop.models import Account
from shop.tasks import deposit
Account.objects.create(pk=1)
with transaction.atomic():
    deposit(1, 100)
    deposit.delay(1, 1)
    while not Inspector(celery_app).key("account:1").in_line:
        time.sleep(0.02)
"""
    env = {"REDIS_URL": redis.url, "PYTHONPATH": str(ROOT)}
    with (
        worker(folder, "shop", **env) as running,
        closing(sqlite3.connect(folder / "shop.sqlite3")) as db,
    ):
        shell(folder, code, **env)
        running.says("succeeded")
        assert db.execute("SELECT balance FROM shop_account").fetchall() == [(101,)]


def test_a_rolled_back_transaction_leaves_no_claim(folder, redis):
    code = """
try:
    place_order("ann", 5000)
except ValueError:
    seen.append(broker.llen("celery"))
seen += [refresh_statement.delay("ann").deduplicated for _ in range(2)]
"""
    assert shell(folder, code, REDIS_URL=redis.url) == [0, False, True]


def test_settings_are_read_under_the_namespace(folder, servers):
    broker, node = servers(2)
    code = f"""
with Redlock.for_app(celery_app).lock("held"):
    for server in broker, Redis.from_url("{node.url}"):
        seen.append([server.ttl(key) for key in server.keys("shop:*:lock:held")])
"""
    on_broker, (ttl,) = shell(folder, code, REDIS_URL=broker.url, REDLOCK_NODES=node.url)
    assert on_broker == []
    assert 0 < ttl <= 20


def test_a_misspelt_setting_stops_the_worker(folder, redis):
    with (folder / "shop" / "settings.py").open("a") as settings:
        settings.write("CELERY_REDLOCK_PREFX = 'shop'\n")

    with worker(folder, "shop", REDIS_URL=redis.url) as running:
        until(lambda: running.status == "exited" or running.ready(), 60)
        assert not running.ready()
        assert running.exit_code() != 0
        complaint = running.logs().splitlines()[-1]
    assert "redlock_prefx" in complaint
    assert "redlock_prefix" in complaint
