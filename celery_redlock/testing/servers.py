"""Throw-away Redis processes on loopback."""

import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import redis
from redis.backoff import NoBackoff
from redis.retry import Retry

_STARTUP = 20.0


@contextmanager
def reserved_port() -> Iterator[int]:
    """Yield a free loopback TCP port that stays ours while its server is down.

    It is below the range of outgoing connections, and parallel test runs respect the UDP socket
    on the same number.
    """
    while True:
        port = random.SystemRandom().randrange(10_000, 20_000)
        with socket.socket(type=socket.SOCK_DGRAM) as reservation:
            try:
                reservation.bind(("127.0.0.1", port))
                socket.create_server(("127.0.0.1", port)).close()
            except OSError:
                continue
            yield port
            return


class RedisServer:
    """A `redis-server` from PATH with no persistence. Use it as a context manager.

    Args:
        config: Further lines for its configuration file, in which `{port}` is filled in.
        sentinel: Whether it is a sentinel.
    """

    def __init__(self, *config: str, sentinel: bool = False) -> None:
        program = shutil.which("redis-server")
        if program is None:
            raise FileNotFoundError("redis-server is not on PATH; install Redis")
        self._cleanup = ExitStack()
        self.port = self._cleanup.enter_context(reserved_port())
        self.folder = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory()))
        self.url = f"redis://127.0.0.1:{self.port}"
        #: A redis-py client for looking at the server.
        self.client = redis.Redis(
            "127.0.0.1", self.port, socket_timeout=10, retry=Retry(NoBackoff(), 1), protocol=2
        )
        lines = ["bind 127.0.0.1", "port {port}", "logfile log", *config]
        if not sentinel:
            lines.insert(0, 'save ""')
        file = self.folder / "redis.conf"
        file.write_text("\n".join(lines).replace("{port}", str(self.port)) + "\n")
        self._command = [program, str(file), *(["--sentinel"] if sentinel else [])]
        self._process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> RedisServer:
        with self._cleanup:
            self._cleanup.callback(self.client.close)
            self._cleanup.callback(self.kill)
            self.start()
            self._cleanup = self._cleanup.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def start(self) -> None:
        """Start the server, empty, and wait until it serves. A running one is left alone."""
        if self._process is not None and self._process.poll() is None:
            return
        self._process = process = subprocess.Popen(self._command, cwd=self.folder)  # noqa: S603
        address = "127.0.0.1", self.port
        for _ in range(int(_STARTUP / 0.005)):
            with suppress(OSError), socket.create_connection(address, _STARTUP) as probe:
                # It listens here before it opens its other ports, and hangs up only once it serves.
                probe.shutdown(socket.SHUT_WR)
                probe.recv(1)
                return
            if process.poll() is not None:
                break
            time.sleep(0.005)
        log = self.folder / "log"
        raise RuntimeError(f"redis-server did not start: {log.exists() and log.read_text()}")

    def kill(self) -> None:
        """End the server at once, as a crash would."""
        if self._process is not None:
            self._process.kill()
            self._process.wait()
            self._process = None

    def restart(self) -> None:
        """Crash, and come back empty on the same port."""
        self.kill()
        self.start()

    def freeze(self) -> None:
        """Keep its connections open, but answer nothing."""
        self._signal(signal.SIGSTOP)

    def thaw(self) -> None:
        """Undo `freeze`."""
        self._signal(signal.SIGCONT)

    def _signal(self, number: int) -> None:
        if self._process is not None:
            self._process.send_signal(number)
