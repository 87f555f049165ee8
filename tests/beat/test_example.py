"""The example, run with the commands in its docstring."""

import os
import re
import signal
import subprocess
import sys

from ..support.processes import ROOT
from ..support.waiting import until

FOLDER = ROOT / "examples" / "beat"


def test_the_clock_goes_on_when_a_beat_is_killed(servers, stack, tmp_path):
    env = {**os.environ, "REDIS_URL": servers(1)[0].url, "C_FORCE_ROOT": "1"}
    processes = {}
    for n, line in enumerate(
        re.findall(r"(?m)^    (celery .*)", (FOLDER / "clock.py").read_text())
    ):
        command = [sys.executable, "-m", *line.split(), *["-c", "2"] * (n == 0)]
        with (log := tmp_path / f"{n}.log").open("w") as file:
            processes[log] = process = subprocess.Popen(
                command, cwd=FOLDER, env=env, stdout=file, stderr=file, start_new_session=True
            )
        stack.callback(process.wait)
        stack.callback(os.killpg, process.pid, signal.SIGKILL)
    worker, *beats = processes

    def printed(pattern):
        return re.findall(pattern, worker.read_text())

    until(lambda: printed(r"\] tick") and all("Starting" in b.read_text() for b in beats), 60)
    sender = max(beats, key=lambda beat: beat.read_text().count("Sending due"))
    processes[sender].kill()
    before = len(printed(r"\] tick"))
    until(lambda: len(printed(r"\] tick")) >= before + 3 and len(printed("report begins")) > 1)

    ticks = printed(r"\] tick (\S+)")
    assert len(ticks) == len(set(ticks))
    assert printed(r"report (begins|ends)")[:3] == ["begins", "ends", "begins"]
