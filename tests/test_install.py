"""What a user installs is complete: Lua scripts, the watchdog process, and dependencies."""

import shutil
import sys
import venv

import pytest

from .examples.programs import run, worker
from .support.processes import ROOT
from .support.waiting import need


@pytest.fixture
def source(tmp_path):
    """A copy of the project as it is now, committed or not."""
    folder = tmp_path / "source"
    shutil.copytree(ROOT / "celery_redlock", folder / "celery_redlock")
    for name in ("pyproject.toml", "README.md", "LICENSE", ".gitignore"):
        shutil.copy(ROOT / name, folder)
    return folder


def wheel(source):
    run(source, sys.executable, "-m", "pip", "wheel", "--no-deps", "-w", "../dist", ".")
    (built,) = (source.parent / "dist").glob("*.whl")
    return str(built)


def git_url(source):
    git = [need("git"), "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Add the project"]):
        run(source, *git, *command)
    return f"git+{source.as_uri()}"


@pytest.mark.timeout(400)
@pytest.mark.parametrize("package", [wheel, git_url])
@pytest.mark.wide
def test_a_fresh_install_runs_locked_tasks(package, source, servers, tmp_path):
    (redis,) = servers(1)
    venv.create(tmp_path / "venv", symlinks=True)
    python = tmp_path / "venv" / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--python", python]
    run(tmp_path, *pip, "install", "--no-compile", package(source))
    shutil.rmtree(source)
    shutil.copy(ROOT / "examples" / "plain_celery" / "tasks.py", tmp_path)

    with worker(tmp_path, "tasks", python=python, REDIS_URL=redis.url) as running:
        running.says(" ready.")
        printed = run(tmp_path, python, "tasks.py", REDIS_URL=redis.url)
        assert running.watchdogs()

    assert "Balances: [10, 20, 30, 40, 50]" in printed
    (marker,) = (tmp_path / "venv").glob("lib/*/site-packages/celery_redlock/py.typed")
    assert str(marker.parent) in run(
        tmp_path, python, "-c", "import celery_redlock; print(celery_redlock.__file__)"
    )
