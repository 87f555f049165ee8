"""The docs' code runs, and what they point to exists."""

import os
import re
import subprocess
import sys

import pytest
from celery import Celery

import celery_redlock
from celery_redlock._celery.calls.options import NAMES
from celery_redlock._celery.config import _SETTINGS

from .examples.programs import worker
from .support.processes import ROOT

PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md"]
PAGES += [
    page for folder in ("docs", "examples", "docker") for page in (ROOT / folder).rglob("*.md")
]


def code(page, redis_url="redis://localhost"):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
    return [block.replace("redis://localhost", redis_url) for block in blocks]


def run(program, folder):
    env = {**os.environ, "PYTHONPATH": str(ROOT)}
    subprocess.run([sys.executable, "-c", program], cwd=folder, env=env, check=True, timeout=100)


def test_the_readmes_tasks_run(servers, tmp_path):
    (declarations,) = code("README.md", servers(1)[0].url)
    (tmp_path / "shop.py").write_text(declarations)
    calls = """from shop import *
assert settle.delay(7, 1).get(60) < settle.delay(7, 2).get(60)
assert reindex.delay(1).get(60) is nightly_report.delay().get(60) is None"""
    with worker(tmp_path, "shop"):
        run(calls, tmp_path)


def test_the_quickstart_runs(servers, tmp_path):
    declarations, calls = code("docs/quickstart.md", servers(1)[0].url)
    (tmp_path / "tasks.py").write_text(declarations)
    with worker(tmp_path, "tasks"):
        run(calls, tmp_path)


def test_the_lock_alone_runs(servers, tmp_path):
    blocks = code("docs/how-to/lock-outside-a-task.md", servers(1)[0].url)
    run("\n".join([*blocks, "import asyncio; asyncio.run(pay(7))"]), tmp_path)


@pytest.mark.parametrize(
    "page", ["control-waiting", "stop-duplicates", "fence-writes", "keep-order", "limit-tenants"]
)
def test_the_how_tos_declare_valid_tasks(page):
    app = Celery(set_as_current=False)
    names = {name: getattr(celery_redlock, name) for name in celery_redlock.__all__}
    members = {"task": lambda **given: app.task(shared=False, **given), "conf": app.conf}
    names["app"] = type("App", (), members)
    for block in code(f"docs/how-to/{page}.md"):
        exec(block, {"__name__": "page", **names})
    assert sum(isinstance(task, celery_redlock.LockedTask) for task in app.tasks.values()) >= 3


def test_the_reference_lists_every_name_option_and_setting():
    text = (ROOT / "docs/reference.md").read_text()
    wanted = [*celery_redlock.__all__, *NAMES, *_SETTINGS]
    assert [name for name in wanted if f"`{name}" not in text] == []


def test_the_guarantees_name_tests_that_exist():
    named = set(re.findall(r"`(test_\w+)`", (ROOT / "docs/guarantees.md").read_text()))
    source = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert named
    assert named <= set(re.findall(r"def (test_\w+)", source))


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", target.read_text().lower())
            assert anchor in [re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings]
