"""Running commands as a user would: in a folder, with an environment, and with a log."""

import json
import os
import subprocess
import sys
from contextlib import AbstractContextManager
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from ..support.processes import Process
from ..support.waiting import until


class _Popen(subprocess.Popen):
    """With the names that `Process` uses."""

    exitcode, join = property(subprocess.Popen.poll), subprocess.Popen.wait


class Program(Process, AbstractContextManager):
    """A command that runs until the `with` block ends, and is then killed with its children."""

    def __init__(self, folder, *command, name="program", **env):
        super().__init__(Path(folder), name)
        with self._log.open("wb") as log:
            self._process = _Popen(
                command,
                cwd=folder,
                env=environment(**env),
                stdout=log,
                stderr=log,
                start_new_session=True,
            )
        self.pid = self._process.pid

    def __exit__(self, *_):
        self.teardown()

    def says(self, text):
        """Wait for the text to show in the log."""
        until(lambda: text in self.logs() or self.status != "running", 90)
        assert text in self.logs(), self.logs()
        return self


def worker(folder, app, *options, python=sys.executable, **env):
    """Start a prefork worker, and do not wait for it."""
    command = [python, "-m", "celery", "-A", app, "worker", "-c", "3", "-l", "info"]
    return Program(folder, *command, "--without-mingle", *options, name="worker", **env)


def run(folder, *command, **env):
    """Return the output of a command that must succeed."""
    done = subprocess.run(
        command,
        cwd=folder,
        env=environment(**env),
        capture_output=True,
        text=True,
        timeout=240,
        start_new_session=True,
        check=False,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


def ask(port, path, body=None):
    """Return the JSON that a server of ours answers."""
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}{path}", body) as reply:
        return json.load(reply)


def environment(**more):
    # Celery's own variables would override the servers that a test has set up.
    foreign = ("CELERY_", "DJANGO_", "OTEL_", "REDLOCK_", "PYTHONPATH")
    inherited = {name: text for name, text in os.environ.items() if not name.startswith(foreign)}
    return {**inherited, "C_FORCE_ROOT": "1", **more}
