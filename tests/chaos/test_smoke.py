"""A small chaos run, so that the harness itself stays in working order."""

import subprocess
import sys
from pathlib import Path

import pytest

from ..support.waiting import need


@pytest.mark.wide
@pytest.mark.timeout(400)
def test_a_small_run_finds_nothing_and_refuses_a_stale_write():
    need("redis-server")
    command = [sys.executable, "-m", "tests.chaos", "--tasks", "150", "--faults", "4"]
    with subprocess.Popen(
        command, cwd=Path(__file__).parents[2], stdout=subprocess.PIPE, text=True
    ) as run:
        try:
            report, _ = run.communicate()
        finally:
            run.terminate()  # on this signal it ends what it has started

    assert run.returncode == 0, report
    assert " and 4 faults" in report
    assert "Stale holders: 1 provoked" in report
