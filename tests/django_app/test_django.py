"""The scenarios in `bank/`. Django can be set up once in a process, so each run has its own."""

import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from celery_redlock.testing.servers import reserved_port

from ..examples.programs import run
from ..support.processes import ROOT
from ..support.waiting import need, until


@pytest.fixture
def scenarios(servers, tmp_path):
    (redis,) = servers(1)

    def scenarios(*names, **env):
        files = [f"tests/django_app/bank/{name}.py" for name in names]
        env.update(TEST_BROKER=redis.url, TEST_FOLDER=str(tmp_path), PYTHONPATH=str(ROOT))
        env.update(DJANGO_SETTINGS_MODULE=f"{__package__}.bank.settings")
        return run(ROOT, sys.executable, "-m", "pytest", "-q", *files, **env)

    return scenarios


@pytest.fixture
def postgres(stack):
    """Run a PostgreSQL of our own with the bank's databases, and give its port."""
    psycopg = pytest.importorskip("psycopg")
    debians = os.pathsep.join(map(str, Path("/usr/lib/postgresql").glob("*/bin")))
    programs = Path(need("initdb", debians)).resolve().parent
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    how = {"cwd": folder, "env": {"LC_ALL": "C"}}
    if os.getuid() == 0:  # it refuses to run as root
        how["user"] = 65534
        os.chown(folder, how["user"], -1)
    subprocess.run(
        [programs / "initdb", "-NA", "trust", "-U", "postgres", "-E", "UTF8", "data"],
        check=True,
        **how,
    )
    port = str(stack.enter_context(reserved_port()))
    command = [programs / "postgres", "-FD", "data", "-h", "127.0.0.1", "-p", port, "-k", ""]
    server = stack.enter_context(subprocess.Popen(command, **how))
    stack.callback(server.send_signal, signal.SIGQUIT)

    def connect():
        assert server.poll() is None
        try:
            return psycopg.connect(host="127.0.0.1", port=port, user="postgres", autocommit=True)
        except psycopg.OperationalError:
            return None

    with until(connect) as connection:
        for name in ("bank", "other"):
            connection.execute(f"CREATE DATABASE {name}")
    return port


def test_on_sqlite(scenarios):
    assert "passed" in scenarios("transactions", "fencing")


@pytest.mark.wide
def test_on_postgresql_and_with_a_paused_holder(scenarios, postgres):
    assert "passed" in scenarios("transactions", "fencing", "pauses", TEST_POSTGRES=postgres)


@pytest.mark.parametrize("prelude", ["pass", "import django.db"], ids=["absent", "unconfigured"])
def test_a_program_without_django_settings_is_left_alone(prelude, steady, prefix):
    program = f"""{prelude}
import sys
from celery import Celery, Task  # kombu itself looks for Django's lazy strings
before = {{name for name in sys.modules if name.startswith("django")}}
from celery_redlock import LockedTask, Redlock
app = Celery(broker="{steady[0].url}", changes={{"redlock_prefix": "{prefix}"}})
def job(): ...
with Redlock.for_app(app).lock("k"):
    app.task(base=LockedTask)(job)()
print({{name for name in sys.modules if name.startswith("django")}} - before)"""
    assert run(ROOT, sys.executable, "-c", program) == "set()\n"
