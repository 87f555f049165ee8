"""The pytest fixtures. Every pytest run imports this, so it loads nothing until one is used."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any

import pytest

from .. import testing

if TYPE_CHECKING:
    from .._lease.lease import Lease


@pytest.fixture(scope="session")
def redlock_nodes() -> Iterator[list[str]]:
    """Give the URLs of three throw-away Redis servers that the whole test run shares."""
    with ExitStack() as stack:
        yield [stack.enter_context(testing.RedisServer()).url for _ in range(3)]


@pytest.fixture
def redlock_servers() -> Iterator[Callable[..., list[testing.RedisServer]]]:
    """Start servers that this test may break: `redlock_servers(count, *config_lines)`."""
    with ExitStack() as stack:
        yield lambda count, *config: [
            stack.enter_context(testing.RedisServer(*config)) for _ in range(count)
        ]


@pytest.fixture
def redlock_isolate(request: pytest.FixtureRequest) -> Iterator[Callable[..., None]]:
    """Give an app empty locks for this test: `redlock_isolate(app, nodes=None, ttl=None)`."""
    with ExitStack() as stack:

        def isolate(app: Any, nodes: Any = None, ttl: Any = None) -> None:
            nodes = request.getfixturevalue("redlock_nodes") if nodes is None else nodes
            stack.enter_context(testing.isolated(app, nodes, ttl=ttl))

        yield isolate


@pytest.fixture
def redlock_hold() -> Iterator[Callable[..., Lease]]:
    """Hold a call's lock until it is released or the test ends: `redlock_hold(task, *args)`."""
    with ExitStack() as stack:

        def hold(task: Any, /, *args: Any, **kwargs: Any) -> Lease:
            lease = testing.hold(task, *args, **kwargs)
            stack.callback(lease.release)
            return lease

        yield hold


@pytest.fixture
def redlock_lose() -> Callable[..., None]:
    """Make whoever runs a call lose its lock: `redlock_lose(task, *args)`."""
    return testing.lose
