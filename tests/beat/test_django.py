"""django-celery-beat's scheduler, on the Django project beside this file."""

import subprocess
import sys

import pytest

from ..support.processes import ROOT


def test_the_scenarios_pass():
    # Django can be set up once in a process, and from then on Celery treats every app as its.
    pytest.importorskip("django_celery_beat")
    command = [sys.executable, "-m", "pytest", "-q", "tests/beat/project/scenarios.py"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
