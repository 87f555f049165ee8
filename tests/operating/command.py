"""Running `celery redlock`: quickly in this process, or as a user would."""

import json
import os
import subprocess
import sys
from typing import NamedTuple

from celery.bin.base import CLIContext
from click.testing import CliRunner

from celery_redlock._cli import redlock as group

from ..support.processes import ROOT


class Outcome(NamedTuple):
    code: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    def row(self, word):
        """Return the words of the one line that has this word."""
        (words,) = [line.split() for line in self.out.splitlines() if word in line.split()]
        return words


def redlock(app, *arguments, typed=None):
    context = CLIContext(app, no_color=False, workdir=None)
    result = CliRunner().invoke(group, arguments, typed, obj=context, catch_exceptions=False)
    return Outcome(result.exit_code, result.stdout, result.stderr)


def for_site(site, *arguments):
    """Return what `subprocess` needs to run the command on a site's app."""
    return {
        "args": [sys.executable, "-m", "celery", "-A", "tests.support.worker_app", *arguments],
        "env": {**os.environ, "PYTHONPATH": str(ROOT), "TEST_SITE": str(site.folder)},
    }


def celery(site, *arguments):
    done = subprocess.run(**for_site(site, *arguments), capture_output=True, text=True, check=False)
    return Outcome(done.returncode, done.stdout, done.stderr)
