import os
import re
import signal
import sys
from contextlib import suppress

import psutil
import pytest

from ..support.processes import ROOT
from ..support.waiting import need, until
from .programs import Program


@pytest.fixture
def demo(tmp_path):
    need("redis-server")
    (temporary := tmp_path / "temporary").mkdir()
    command = [sys.executable, ROOT / "examples" / "demo.py"]
    with Program(tmp_path, *command, TMPDIR=str(temporary), PYTHONUTF8="1") as program:
        yield program


def alive(processes):
    found = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            if process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                found.append(process)
    return found


def family(demo):
    """Return the demo's Redis servers and all its descendants, once it is under way."""
    demo.says("tasks each read")
    everyone = set(demo._descendants())
    return [process for process in everyone if process.name() == "redis-server"], everyone


def test_the_total_is_wrong_without_the_lock_and_right_with_it(demo):
    servers, everyone = family(demo)
    assert len(servers) == 6
    until(lambda: len(alive(servers)) == 5, 60)
    assert demo.exit_code() == 0, demo.logs()

    without, within = demo.logs().split("With base=LockedTask")
    peak, balance = re.search(r"At most (\d+) at once. Balance (\d+) of 120", without).groups()
    assert int(peak) > 1
    assert int(balance) < 120
    assert "At most 1 at once. Balance 120 of 120: right" in within
    assert "a node is killed" in within
    assert "make demo-web" in within
    assert "overlaps" in without
    assert "overlaps" not in within
    assert [len(re.findall(r"worker-[12] │ *█", part)) for part in (without, within)] == [12, 12]
    assert "Traceback" not in demo.logs()
    until(lambda: not alive(everyone))


@pytest.mark.parametrize("stop", ["ctrl-c", "kill"])
def test_an_interrupted_demo_leaves_nothing_behind(demo, tmp_path, stop):
    _, everyone = family(demo)
    if stop == "ctrl-c":
        os.killpg(demo.pid, signal.SIGINT)  # a terminal signals the whole foreground group
    else:
        demo.kill("SIGTERM")

    assert demo.exit_code() == 1
    assert "Interrupted" in demo.logs()
    assert "Traceback" not in demo.logs()
    until(lambda: not alive(everyone))
    assert not list((tmp_path / "temporary").iterdir())
