import os
import shutil
import time

import pytest

from celery_redlock._base.clock import now


def until(condition, timeout=30):
    """Return the condition's first true value."""
    began = now()
    while not (value := condition()):
        waited = now() - began
        assert waited < timeout, f"still false after {timeout} s"
        time.sleep(min(0.005 + waited / 20, 0.03))  # the polling of all tests shares the CPU
    return value


def throughout(seconds, condition):
    """Check that the condition stays true for a span of time that the test is about."""
    end = now() + seconds
    while now() < end:
        assert condition()
        time.sleep(0.02)


def need(program, path=None):
    """Return the program's path. Its absence is a skip on a laptop and a failure in CI."""
    found = shutil.which(program, path=path) or shutil.which(program)
    if not found:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{program} is not installed")
    return found
