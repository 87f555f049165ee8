"""The locks under test, each as a function from a key to a context manager for one thread.

The peers get a dedicated connection to each node, which spares them redis-py's pool, and no
socket timeout, which spares them a system call for each read and write.
"""

import redis

from celery_redlock import Redlock

from .harness import OURS, calls, settle, until

TTL, _POLL = 30, 0.001
DEDICATED = {"single_connection_client": True, "socket_timeout": None, "protocol": 2}


def client(url):
    return redis.Redis.from_url(url, **DEDICATED)


def ours(urls):
    return Redlock(urls, ttl=TTL).lock


def redis_py(urls):
    (node,) = map(client, urls)
    return lambda key: node.lock(key, timeout=TTL, sleep=_POLL, thread_local=False)


def redlock_py(urls):
    import redlock

    manager = redlock.Redlock(list(map(client, urls)), retry_count=10**9, retry_delay=_POLL)

    class Block:
        def __init__(self, key):
            self._key = key

        def __enter__(self):
            self._lock = manager.lock(self._key, TTL * 1000)

        def __exit__(self, *_):
            manager.unlock(self._lock)

    return Block


def pottery(urls):
    import pottery

    class Lock(pottery.Redlock):
        _RETRY_DELAY = 2 * _POLL  # it sleeps for a random part of this

    masters = frozenset(map(client, urls))
    return lambda key: Lock(key=key, masters=masters, auto_release_time=TTL)


LOCKS = {OURS: ours, "redis-py Lock": redis_py, "redlock-py": redlock_py, "pottery": pottery}


def python_redis_lock(urls):
    import redis_lock

    (node,) = map(client, urls)
    return lambda key: redis_lock.Lock(node, key, expire=TTL)


#: Those that serve their waiters in turn.
FAIR = {OURS: ours, "python-redis-lock": python_redis_lock}


def take_many(nodes, count):
    locks = Redlock(nodes, ttl=TTL)
    return [locks.try_lock(f"lease:{index}") for index in range(count)]


def able(nodes):
    """Name the locks that work on this many nodes."""
    return [name for name in LOCKS if nodes == 1 or name != "redis-py Lock"]


def on(nodes):
    return f"{nodes} node{'s' * (nodes > 1)}"


def await_releases(servers, before, count, nodes=None, release="del"):
    """Wait until `count` locks are released on a majority, and the other nodes have caught up.

    `before` is the servers' count of `release` commands at the start. A node deletes only a key
    that it has granted, so this also proves that the locks were taken.
    """
    needed = before + count * ((nodes or len(servers)) // 2 + 1)
    until(lambda: calls(servers, release) >= needed, f"{count} releases", 20, pause=0.0005)
    settle(servers)
