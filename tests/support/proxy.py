"""A loopback TCP proxy that a test can slow down, silence or cut."""

import queue
import socket
import threading
import time
from contextlib import suppress

from celery_redlock._base.clock import now


class Proxy:
    def __init__(self, port, delay=0.0):
        #: Where new connections go, and how long bytes take in each direction.
        self.target, self.delay = port, delay
        self.refusing = False
        #: While one is clear, bytes in that direction are held back.
        self.requests, self.replies = threading.Event(), threading.Event()
        self.heal()
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.port = self._listener.getsockname()[1]
        self.url = f"redis://127.0.0.1:{self.port}"
        self._sockets = []
        self._start(self._accept)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._shut(self._listener)
        self.cut()
        self.heal()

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
                client, _ = self._listener.accept()
                try:
                    if self.refusing:
                        raise ConnectionRefusedError
                    server = socket.create_connection(("127.0.0.1", self.target))
                except OSError:
                    client.close()
                    continue
                for each in (client, server):
                    each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                self._sockets += [client, server]
                for source, sink, gate in (
                    (client, server, self.requests),
                    (server, client, self.replies),
                ):
                    chunks = queue.SimpleQueue()
                    self._start(self._receive, source, chunks)
                    self._start(self._forward, chunks, sink, gate)

    def _receive(self, source, chunks):
        with suppress(OSError):
            while data := source.recv(65536):
                chunks.put((now() + self.delay, data))
        chunks.put((0, b""))

    def _forward(self, chunks, sink, gate):
        with suppress(OSError):
            while (chunk := chunks.get())[1]:
                if (pause := chunk[0] - now()) > 0:
                    time.sleep(pause)
                gate.wait()
                sink.sendall(chunk[1])
        gate.wait()
        with suppress(OSError):
            sink.shutdown(socket.SHUT_WR)

    @staticmethod
    def _start(function, *args):
        threading.Thread(target=function, args=args, daemon=True).start()

    @staticmethod
    def _shut(sock):
        with suppress(OSError):
            sock.shutdown(socket.SHUT_RDWR)
        sock.close()
