"""A loopback TCP proxy that a test can slow down, silence or cut."""

import itertools
import queue
import re
import socket
import threading
import time
from collections import deque
from contextlib import ExitStack, suppress
from functools import partial

from celery_redlock._base.clock import now
from celery_redlock.testing.servers import reserved_port


class Proxy:
    """It stands for the network, and so hides from CLIENT INFO, unless it is `visible`."""

    def __init__(self, port, delay=0.0, *, visible=False):
        self._visible = visible
        #: Where new connections go, and how long bytes take in each direction. With None
        #: it never delays, and needs half as many threads.
        self.target, self.delay = port, delay
        self.refusing = False
        #: While one is clear, bytes in that direction are held back.
        self.requests, self.replies = threading.Event(), threading.Event()
        self.heal()
        self._reservation = ExitStack()
        self.port = self._reservation.enter_context(reserved_port())
        self._listener = socket.create_server(("127.0.0.1", self.port))
        self.url = f"redis://127.0.0.1:{self.port}"
        self._sockets = []
        self._start(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._shut(self._listener)
        self.cut()
        self.heal()
        self._reservation.close()

    def silence(self):
        self.requests.clear()
        self.replies.clear()

    def heal(self):
        self.refusing = False
        self.requests.set()
        self.replies.set()

    def cut(self):
        """Close every connection."""
        while self._sockets:
            self._shut(self._sockets.pop())

    def _accept(self):
        with suppress(OSError):
            while True:
                client, (_, port) = self._listener.accept()
                try:
                    if self.refusing:
                        raise ConnectionRefusedError
                    server = socket.create_connection(("127.0.0.1", self.target))
                except OSError:
                    client.close()
                    continue
                for each in (client, server):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                names = [b" addr=127.0.0.1:%d " % n for n in (server.getsockname()[1], port)]
                self._sockets += [client, server]
                both_ended = threading.Barrier(2, partial(self._shut_both, client, server))
                for source, sink, gate, edit in (
                    (client, server, self.requests, bytes),
                    (server, client, self.replies, partial(self.edit_reply, *names)),
                ):
                    chunks = self._receive(source, edit)
                    if self.delay is not None:
                        chunks = self._read_ahead(chunks)
                    self._start(self._forward, chunks, sink, gate, both_ended)

    def edit_reply(self, ours, clients, data):
        # Outgoing ports all have five digits, so the reply keeps its length.
        return data if self._visible else data.replace(ours, clients)

    def _receive(self, source, edit):
        with suppress(OSError):
            while data := source.recv(65536):
                yield now() + (self.delay or 0), edit(data)

    def _read_ahead(self, chunks):
        waiting = queue.SimpleQueue()
        self._start(lambda: deque(map(waiting.put, itertools.chain(chunks, [None])), maxlen=0))
        return iter(waiting.get, None)

    def _forward(self, chunks, sink, gate, both_ended):
        with suppress(OSError):
            for chunk in chunks:
                if (pause := chunk[0] - now()) > 0:
                    time.sleep(pause)
                gate.wait()
                sink.sendall(chunk[1])
        gate.wait()
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)
        both_ended.wait()

    def _shut_both(self, client, server):
        self._shut(client)
        self._shut(server)

    @staticmethod
    def _start(function, *args):
        threading.Thread(target=function, args=args, daemon=True).start()

    @staticmethod
    def _shut(sock):
        with suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
        sock.close()


class Nameless(Proxy):
    """A managed service whose INFO does not tell one process from the next."""

    def __init__(self, port, run_id):
        self._run_id = run_id
        super().__init__(port, visible=True)

    def edit_reply(self, _ours, _clients, data):
        if not re.match(rb"\$\d+\r\n# ", data):
            return data
        # This relies on INFO's reply arriving whole, as one of its size does on loopback.
        text = b"# Server\r\nredis_version:7.1\r\n%brole:master\r\n" % self._run_id
        return b"$%d\r\n%b\r\n" % (len(text), text)
