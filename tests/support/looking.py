"""Looking at the nodes directly, and at a lock as another process would."""

import multiprocessing

from celery_redlock import LockUnavailable
from celery_redlock._base.clock import wall
from celery_redlock._node.script import pack

from .waiting import until

FORK = multiprocessing.get_context("fork")


def lock_key(prefix, key):
    return f"{prefix}:{{v1}}:lock:{key}"


def holders(nodes, prefix, key):
    """Count the nodes on which the key is set."""
    return sum(node.client.exists(lock_key(prefix, key)) for node in nodes)


def leftovers(node, prefix):
    """List the keys and records that are there beside the node's marker."""
    state = f"{prefix}:{{v1}}:state".encode()
    found = [*node.client.scan_iter(f"{prefix}:*"), *node.client.hkeys(state)]
    return [name.decode() for name in found if name.startswith(prefix.encode()) and name != state]


def granted(locks, key="k", **options):
    """Say whether a rival would get the key now."""
    try:
        lease = locks.try_lock(key, **options)
    except LockUnavailable:
        return False
    if lease:
        lease.release()
    return lease is not None


def scripts_run(node):
    return node.client.info("commandstats").get("cmdstat_evalsha", {}).get("calls", 0)


def await_guards(locks):
    """Wait until every node that is up, and not just a majority, is past its restart guard."""
    with locks.lock("ready", wait=30):
        quorum = locks._locker.quorum
    replies = quorum.ask(pack((b"HGET", quorum.state_key, b"open")))
    last = max(int(reply) for reply in replies if isinstance(reply, bytes))
    until(lambda: wall() * 1000 > last)
    return locks
