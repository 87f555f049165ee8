import re
import sys

import pytest

from ..support.processes import ROOT
from ..support.waiting import need
from .programs import Program


@pytest.fixture
def story(tmp_path):
    def story(*options):
        need("redis-server")
        with Program(tmp_path, sys.executable, ROOT / "examples/fencing.py", *options) as program:
            assert program.exit_code() == 0, program.logs()
            return program.logs()

    return story


def test_the_database_refuses_a_paused_holders_write(story):
    told = story()
    first, second = map(int, re.findall(r"reads 100 with token (\d+)", told))
    assert first < second
    assert told.index("B writes 120: accepted") < told.index("A writes 101: refused")
    assert "A learns: The lock on 'account' was lost" in told
    assert "The balance is 120" in told


def test_without_tokens_the_stale_write_lands(story):
    told = story("--unfenced")
    assert told.index("B writes 120: accepted") < told.index("A writes 101: accepted")
    assert "The balance is 101" in told
