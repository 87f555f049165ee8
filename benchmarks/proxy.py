"""A slow link to loopback servers, in a process of its own."""

import select
import socket
from collections import deque
from contextlib import contextmanager, suppress
from statistics import median

from .harness import helper, now

_listeners = {}


@contextmanager
def slow_link(servers, round_trip):
    """Yield the servers' URLs behind the delay, and the round trip that a PING really takes."""
    with helper() as proxy:
        ports = proxy(_listen, [server.port for server in servers])
        proxy.start(_relay, round_trip / 2)
        yield tuple(f"redis://127.0.0.1:{port}" for port in ports), _ping(ports[0])


def _ping(port):
    times = []
    with socket.create_connection(("127.0.0.1", port), timeout=10) as link:
        for _ in range(25):
            start = now()
            link.sendall(b"PING\r\n")
            link.recv(16)
            times.append(now() - start)
    return median(times)


def _listen(ports):
    _listeners.update({socket.create_server(("127.0.0.1", 0)): port for port in ports})
    return [listener.getsockname()[1] for listener in _listeners]


def _relay(delay):
    other_end, in_flight = {}, deque()
    while True:
        # Unlike poll and epoll, select does not round its timeout up to a millisecond.
        timeout = max(in_flight[0][0] - now(), 0) if in_flight else None
        for source in select.select([*_listeners, *other_end], [], [], timeout)[0]:
            if source in _listeners:
                client = source.accept()[0]
                server = socket.create_connection(("127.0.0.1", _listeners[source]))
                other_end.update({client: server, server: client})
                for end in client, server:
                    end.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                continue
            data = b""
            with suppress(OSError):
                data = source.recv(65536)
            in_flight.append((now() + delay, other_end[source], data))
            if not data:
                del other_end[source]
        while in_flight and in_flight[0][0] <= now():
            _, sink, data = in_flight.popleft()
            with suppress(OSError):
                if data:
                    sink.sendall(data)
                else:
                    sink.shutdown(socket.SHUT_WR)
