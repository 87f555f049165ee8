"""The scenarios in `bank/`. Django can be set up once in a process, so each run has its own."""

import sys

import pytest

from ..examples.programs import run
from ..support.processes import ROOT, postgresql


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
    return stack.enter_context(postgresql("bank", "other"))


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
