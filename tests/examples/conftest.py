import shutil

import pytest

from ..support.processes import ROOT


@pytest.fixture
def example(tmp_path):
    """Copy an example's folder, so that running it writes nothing into the checkout."""
    leftovers = shutil.ignore_patterns("*.sqlite3", "__pycache__")
    return lambda name: shutil.copytree(ROOT / "examples" / name, tmp_path / name, ignore=leftovers)


@pytest.fixture
def redis(servers):
    return servers(1)[0]
