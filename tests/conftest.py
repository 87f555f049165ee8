import gc
import os
import re
import uuid
from contextlib import ExitStack
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings
from pytest_celery import CeleryTestBackend, CeleryTestBroker, CeleryTestWorker

from celery_redlock import Redlock
from celery_redlock.testing import RedisServer

from .support.looking import await_guards
from .support.processes import Process, Service, rabbitmq
from .support.site import Site
from .support.strays import retire_strays
from .support.waiting import need

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")
# Each of hundreds of workers would compile the package again.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
# Linux shares the CPU out by session. With one for each test process, no test can starve another.
# Ctrl-C would not reach their servers, so this is only for CI.
if os.environ.get("CI") and os.environ.get("PYTEST_XDIST_WORKER") and os.getsid(0) != os.getpid():
    os.setsid()

_PROMISES = Path(__file__).parents[1] / "docs" / "guarantees.md"
_STARTS_SERVERS = {"site", "servers", "stack", "example", "nodes"}
#: Whole programs, unusual servers and large loads, which are slow.
_WIDE_FILES = (
    *("tests/examples/", "tests/observing/test_flower", "tests/observing/test_otel_prefork"),
    *("tests/beat/test_processes", "tests/beat/test_django", "tests/beat/test_singleton"),
    *("tests/lock/test_topologies", "tests/lock/test_guard_length", "tests/lock/test_refusals"),
    *("tests/lock/test_nameless_nodes", "tests/django_app/", "tests/web/test_command"),
    *("tests/lock/test_forgetful_nodes", "tests/operating/test_plugin", "tests/beat/test_example"),
    *("tests/simulation/test_simulation.py::test_with", "tests/lock/test_crowds"),
)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test that starts servers, `make test` runs the first case. The others are wide.

    So are the tests with workers, which are slow to start, unless a promise cites them. Of those,
    `make test-wide` runs the first case on each broker, and only `make test-all` runs the others.
    """
    seen, cited = set(), set(re.findall(r"test_\w+", _PROMISES.read_text()))
    sampled = set()
    for item in items:
        if "site" in item.fixturenames and item.originalname not in cited:
            if (case := (item.function, "rabbitmq" in item.name)) in sampled:
                item.add_marker(pytest.mark.rest)
            sampled.add(case)
        # RabbitMQ is slow to start, so one test process runs all that need it.
        if "rabbitmq" in item.name:
            item.add_marker(pytest.mark.xdist_group("rabbitmq"))
            item.add_marker(pytest.mark.wide)
        elif item.nodeid.startswith(_WIDE_FILES) or (
            "site" in item.fixturenames and item.originalname not in cited
        ):
            item.add_marker(pytest.mark.wide)
        elif _STARTS_SERVERS & set(item.fixturenames):
            if item.function in seen:
                item.add_marker(pytest.mark.wide)
            seen.add(item.function)


def pytest_collection_finish():
    # A full collection of all that the suite imports holds the GIL for most of a 2 s TTL.
    gc.freeze()


@pytest.fixture(autouse=True)
def _no_strays():
    retire_strays()
    gc.collect()
    gc.freeze()  # or what earlier tests have left makes each full collection longer


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def servers(stack):
    """Start Redis processes that the test may break."""
    need("redis-server")
    return lambda count, *config: [stack.enter_context(RedisServer(*config)) for _ in range(count)]


@pytest.fixture(scope="session")
def steady():
    """Five nodes that tests share and do not break."""
    need("redis-server")
    with ExitStack() as stack:
        yield [stack.enter_context(RedisServer()) for _ in range(5)]


@pytest.fixture(params=[1, 3, 5], ids=lambda count: f"{count}-nodes")
def nodes(request, steady):
    return steady[: request.param]


@pytest.fixture
def prefix():
    return uuid.uuid4().hex


@pytest.fixture
def connect(prefix):
    """Make a Redlock, and wait out the restart guard of fresh nodes."""

    def connect(nodes, **settings):
        return await_guards(Redlock([node.url for node in nodes], prefix=prefix, **settings))

    return connect


@pytest.fixture
def locks(connect, nodes):
    return connect(nodes)


@pytest.fixture(scope="session")
def rabbitmq_url():
    with rabbitmq() as url:
        yield url


@pytest.fixture
def broker():
    """Parametrize this to choose the broker."""
    return "redis"


@pytest.fixture
def celery_broker(request, broker, servers):
    if broker == "rabbitmq":
        return CeleryTestBroker(Service(request.getfixturevalue("rabbitmq_url")))
    (server,) = servers(1)
    return CeleryTestBroker(Service(server.url, server))


@pytest.fixture
def celery_backend(steady):
    return CeleryTestBackend(Service(f"{steady[-1].url}/1"))


@pytest.fixture
def celery_worker(tmp_path):
    worker = CeleryTestWorker(Process(tmp_path, "w0"), app=None)
    yield worker
    worker.teardown()


@pytest.fixture
def site(celery_setup, tmp_path):
    site = Site(celery_setup, tmp_path)
    yield site
    site.stop()
