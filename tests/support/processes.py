"""Local processes in the shape of the containers that pytest-celery's nodes wrap."""

import getpass
import os
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import psutil
from kombu import Connection

from celery_redlock.testing.servers import reserved_port

from . import command
from .waiting import need, until

ROOT = Path(__file__).parents[2]


class Service:
    """A broker or backend that is running already."""

    def __init__(self, url, server=None):
        self.celeryconfig = {"url": url, "host_url": url}
        self.server = server

    def ready(self):
        return True

    def teardown(self):
        pass


class Process:
    """A `celery` command for the app in `folder`."""

    def __init__(self, folder, name):
        self.name = self.id = name
        self._folder, self._log = folder, folder / f"{name}.log"
        self._process, self._family = None, set()
        #: A folder with another version of the library.
        self.package = None

    def start(self, *arguments):
        self._log.write_bytes(b"")
        arguments = ["-A", "tests.support.worker_app", *arguments]
        self._process = command.start(arguments, self._folder, self._environment(), self._log)
        self.pid = self._process.pid

    def python(self, program):
        """Run a program as this process would, and return what it prints."""
        return subprocess.check_output(
            [sys.executable, "-c", program], cwd=self._folder, env=self._environment(), text=True
        )

    def _environment(self):
        path = f"{self.package}:{ROOT}" if self.package else str(ROOT)
        return {
            **os.environ,
            "PYTHONPATH": path,
            "TEST_SITE": str(self._folder),
            "C_FORCE_ROOT": "1",
        }

    @property
    def status(self):
        return "running" if self._process and self._process.exitcode is None else "exited"

    def ready(self):
        return " ready." in self.logs()

    def logs(self):
        return self._log.read_text(errors="replace") if self._log.exists() else ""

    def exit_code(self):
        until(lambda: self.status == "exited", 60)
        return self._process.exitcode

    def watchdogs(self):
        """List the live watchdog processes that this worker has started."""
        found = []
        for process in self._descendants():
            with suppress(psutil.Error):
                if "watchdog.process" in " ".join(process.cmdline()):
                    found.append(process)
        return found

    def kill(self, signal="SIGKILL"):
        self._descendants()
        if self.status == "running":
            os.kill(self.pid, _number(signal))

    def kill_everything(self):
        """End the worker and its watchdog at one moment, as the death of their host would."""
        family = self._descendants()
        folders = {process.cmdline()[3] for process in self.watchdogs()}
        for number in (signal.SIGSTOP, signal.SIGKILL):
            for process in family:
                with suppress(psutil.Error):
                    process.send_signal(number)
        self._process.join()
        for folder in folders:
            shutil.rmtree(folder, ignore_errors=True)

    def reload(self):
        pass

    def teardown(self):
        if self._process:
            self.kill_everything()
            print(f"--- {self.name}\n{self.logs()[-6000:]}")

    def _descendants(self):
        if self.status == "running":
            with suppress(psutil.Error):
                me = psutil.Process(self.pid)
                self._family |= {me, *me.children(recursive=True)}
        return self._family


def _number(name):
    return signal.Signals[name] if isinstance(name, str) else name


@contextmanager
def rabbitmq(*config):
    """Run a RabbitMQ of our own, and yield its URL."""
    path = f"{os.environ.get('RABBITMQ_BIN', '/usr/lib/rabbitmq/bin')}:{os.environ['PATH']}"
    program = need("rabbitmq-server", path)
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        port, distribution, mapper = (stack.enter_context(reserved_port()) for _ in range(3))
        lines = [f"listeners.tcp.1 = 127.0.0.1:{port}", *config]
        (folder / "rabbitmq.conf").write_text("\n".join(lines) + "\n")
        (folder / "plugins").write_text("[].")
        env = {
            **os.environ,
            "HOME": str(folder),
            "PATH": path,
            "USER": getpass.getuser(),
            "ERL_EPMD_PORT": str(mapper),
            "RABBITMQ_NODENAME": f"test{port}@localhost",
            "RABBITMQ_DIST_PORT": str(distribution),
            "RABBITMQ_CONFIG_FILE": str(folder / "rabbitmq.conf"),
            "RABBITMQ_MNESIA_BASE": str(folder / "data"),
            "RABBITMQ_LOG_BASE": str(folder / "log"),
            "RABBITMQ_ENABLED_PLUGINS_FILE": str(folder / "plugins"),
            "RABBITMQ_SERVER_ADDITIONAL_ERL_ARGS": (
                "+sbwt none +sbwtdcpu none +sbwtdio none -start_epmd false "
                "-rabbit channel_tick_interval 500 -kernel inet_dist_use_interface {127,0,0,1}"
            ),
        }
        for words in ([need("epmd", path), "-address", "127.0.0.1"], [program]):
            log = stack.enter_context((folder / "output").open("ab"))
            process = subprocess.Popen(
                words, env=env, cwd=folder, stdout=log, stderr=log, start_new_session=True
            )
            stack.callback(process.wait)
            stack.callback(os.killpg, process.pid, signal.SIGKILL)
        url = f"amqp://guest:guest@127.0.0.1:{port}//"

        def listening():
            assert process.poll() is None, (folder / "output").read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", port)) == 0

        until(listening, 100)
        Connection(url).ensure_connection(timeout=20).release()
        yield url


@contextmanager
def postgresql(*databases):
    """Run a PostgreSQL of our own, and yield its port."""
    import psycopg

    debians = os.pathsep.join(map(str, Path("/usr/lib/postgresql").glob("*/bin")))
    programs = Path(need("initdb", debians)).resolve().parent
    with ExitStack() as stack:
        folder = stack.enter_context(tempfile.TemporaryDirectory())
        how = {"cwd": folder, "env": {"LC_ALL": "C"}, "stdout": subprocess.DEVNULL}
        if os.getuid() == 0:  # it refuses to run as root
            how["user"] = 65534
            os.chown(folder, how["user"], -1)
        subprocess.run(
            [programs / "initdb", "-NA", "trust", "-U", "postgres", "-E", "UTF8", "data"],
            check=True,
            **how,
        )
        port = str(stack.enter_context(reserved_port()))
        words = [programs / "postgres", "-FD", "data", "-h", "127.0.0.1", "-p", port, "-k", ""]
        words += ["-c", "log_min_messages=panic"]
        server = stack.enter_context(subprocess.Popen(words, **how))
        stack.callback(server.send_signal, signal.SIGQUIT)

        def connect():
            assert server.poll() is None
            try:
                return psycopg.connect(
                    host="127.0.0.1", port=port, user="postgres", autocommit=True
                )
            except psycopg.OperationalError:
                return None

        with until(connect) as connection:
            for name in databases:
                connection.execute(f"CREATE DATABASE {name}")
        yield port
