"""Keeping one test's clients out of the next.

A client dials a dead node for a TTL after its last use. It would show in a later test's logs and
metrics, and reach any new server that is given the same port.
"""

import socket

from celery_redlock import LockUnavailable
from celery_redlock._lease.locker import Locker
from celery_redlock._node import dial, transport


def retire_strays():
    """Cut off every node whose server's port is no longer reserved."""
    dial.used -= {address for address in list(dial.used) if all(map(_is_gone, address.endpoints))}
    for each in list(transport.everyone):
        for connector in each.connectors:
            dialer = connector.dialer
            if dialer.dial is not _refuse and all(map(_is_gone, dialer.address.endpoints)):
                dialer.dial, connector._complain = _refuse, lambda _: None
                Locker._all.pop(each.settings, None)


def _refuse(_recent):
    raise LockUnavailable("its test is over")


def _is_gone(endpoint):
    _, port = endpoint
    if not 10_000 <= port < 20_000:
        return False
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        try:
            probe.bind(("127.0.0.1", port))
        except OSError:
            return False
    return True
