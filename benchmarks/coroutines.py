"""Coroutines that lock on one event loop."""

import asyncio
import uuid
from contextlib import AsyncExitStack
from functools import partial

import redis.asyncio

from celery_redlock import Redlock

from .contenders import DEDICATED, TTL, await_releases, on
from .harness import BEST, OURS, Row, alternate, at_least, calls, now, redis_servers, size, urls


def run():
    """Coroutines on their own keys.

    Each loops over `async with` blocks. Ours draws a fencing token for each, which the peers do
    not. The peers' connections are pooled, and opened before the clock starts.
    """
    with redis_servers(5) as five:
        for nodes, members in size([(1, 1), (1, 1000), (5, 1), (5, 1000)], [(1, 100)]):
            makers = {OURS: _ours, "pottery": _pottery}
            makers |= {"redis.asyncio Lock": _redis_py} if nodes == 1 else {}
            runs = {
                name: partial(_run, make, five[:nodes], members) for name, make in makers.items()
            }
            title = f"{members:,} coroutine{'s' * (members > 1)}, {on(nodes)}"
            yield Row(title, "locks/s", alternate(runs, 3), at_least(2, BEST))


def _ours(nodes, _clients):
    return Redlock(nodes, ttl=TTL).lock


def _redis_py(_nodes, clients):
    return lambda key: clients[0].lock(key, timeout=TTL, thread_local=False)


def _pottery(_nodes, clients):
    import pottery

    return lambda key: pottery.AIORedlock(key=key, masters=clients, auto_release_time=TTL)


def _run(make, servers, members):
    return asyncio.run(_rate(make, servers, members))


async def _rate(make, servers, members):
    async def loop(end):
        prefix, count = uuid.uuid4().hex[:12], 0
        while not count or now() < end:
            async with lock(f"{prefix}:{count}"):
                count += 1
        return count

    async def rush(seconds):
        before, start = calls(servers, "del"), now()
        count = sum(await asyncio.gather(*(loop(start + seconds) for _ in range(members))))
        await_releases(servers, before, count)
        return count / (now() - start)

    options = {**DEDICATED, "single_connection_client": members == 1, "max_connections": 10_000}
    async with AsyncExitStack() as stack:
        clients = [redis.asyncio.from_url(url, **options) for url in urls(servers)]
        for client in clients:
            stack.push_async_callback(client.aclose)
        lock = make(urls(servers), clients)
        await rush(0)
        return await rush(size(0.8, 0.2))
