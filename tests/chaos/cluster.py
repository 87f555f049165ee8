"""The processes of a run: a broker, lock nodes, and hosts that each run a worker or a beat."""

import os
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from celery_redlock.testing import RedisServer

from ..support.proxy import Proxy
from .app import build
from .broker import BROKERS

_ROOT = Path(__file__).parents[2]
_QUIET = ("--without-mingle", "--without-gossip", "--without-heartbeat")
_POOLS = {"worker0": "prefork", "worker1": "prefork", "worker2": "threads"}
_BEATS = 2
#: The commit of version 0.1.
_RELEASE = "98e774e"


class Node:
    def __init__(self, name, server):
        self.name, self.server = name, server
        #: Held by the one fault that may be at work on it.
        self.busy = threading.Lock()


class Host:
    """One `celery` command with all that it starts. It reaches each node by a proxy of its own."""

    def __init__(self, name, arguments, folder, environment, proxies):
        self.name, self.proxies, self.busy = name, proxies, threading.Lock()
        self.log = folder / f"{name}.log"
        self.forks = "prefork" in arguments
        self._command = [sys.executable, "-m", "celery", "-A", f"{__package__}.worker_app"]
        self._command += [*arguments, "-l", "warning"]
        self._ready, self._folder = folder / f"gate-{name}", folder
        self._environment = {
            **os.environ,
            "PYTHONPATH": str(_ROOT),
            "C_FORCE_ROOT": "1",
            "CHAOS_HOST": name,
            "CHAOS_FOLDER": str(folder),
            "CHAOS_NODES": ",".join(proxy.url for proxy in proxies),
            **environment,
        }
        self._main, self._seen, self._ledger_folders = None, set(), set()

    def start(self):
        self._ready.unlink(missing_ok=True)
        with self.log.open("ab") as log:
            self._main = psutil.Popen(
                self._command,
                cwd=self._folder,
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )

    def is_ready(self):
        """Raise if the command has exited by itself."""
        if self._main.poll() is not None:
            raise RuntimeError(f"{self.name} exited with {self._main.returncode}; see its log")
        return self._ready.exists()

    def family(self):
        """Return the pool's children and the watchdog processes."""
        children, watchdogs = [], []
        for process in self._main.children() if self._main.poll() is None else ():
            self._seen.add(process)
            with suppress(psutil.Error):
                words = process.cmdline()
                if "watchdog.process" in " ".join(words):
                    watchdogs.append(process)
                    self._ledger_folders |= {w for w in words if "/redlock-worker-" in w}
                elif words:
                    children.append(process)
        return children, watchdogs

    def has(self, pid):
        return pid in [process.pid for process in (self._main, *self.family()[0])]

    def freeze(self):
        """Stop every process, as a paused machine would. Return them."""
        # The main process goes first, so that it starts no others.
        halt([self._main], signal.SIGSTOP)
        children, watchdogs = self.family()
        halt(children + watchdogs, signal.SIGSTOP)
        return [self._main, *children, *watchdogs]

    def kill(self, *, spare_watchdog=False):
        halt([self._main], signal.SIGSTOP)
        children, watchdogs = self.family()
        send([*children, self._main, *(() if spare_watchdog else watchdogs)], signal.SIGKILL)
        self._main.wait()

    def remove(self):
        """End every process that this host ever had, and clear up after them."""
        if self._main is not None:
            self.kill()
        halt([process for process in self._seen if process.is_running()], signal.SIGKILL)
        for folder in self._ledger_folders:
            shutil.rmtree(folder, ignore_errors=True)


def send(processes, number):
    """Signal those that still live. psutil does not mistake a reused process id for them."""
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.send_signal(number)


def halt(processes, number):
    """Send SIGSTOP or SIGKILL, and wait for it: other threads run on until one takes the signal."""
    send(processes, number)
    halted = {psutil.STATUS_ZOMBIE, psutil.STATUS_DEAD}
    if number == signal.SIGSTOP:
        halted.add(psutil.STATUS_STOPPED)
    end = time.monotonic() + 10
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() not in halted and time.monotonic() < end:
                time.sleep(0.001)


def _unpack_release(folder):
    (target := folder / "released").mkdir()
    command = ["git", "archive", _RELEASE, "celery_redlock"]
    archive = subprocess.check_output(command, cwd=_ROOT)
    subprocess.run(["tar", "-x"], input=archive, cwd=target, check=True)
    return target


class Cluster:
    """Starts everything, and leaves its ending to `stack`."""

    def __init__(self, stack, folder, nodes, broker):
        self._stack, self._folder = stack, folder
        self.broker = Node("broker", BROKERS[broker](stack))
        urls = self.broker.server.url, stack.enter_context(RedisServer()).url
        self._environment = {"CHAOS_BROKER": urls[0], "CHAOS_STORE": urls[1]}
        self.nodes = [Node(f"node{n}", stack.enter_context(RedisServer())) for n in range(nodes)]
        #: The driver's app. It reaches the nodes directly.
        self.app = build(folder, *urls, [node.server.url for node in self.nodes])
        stack.callback(self.app.close)
        self.workers = [self._worker(name, "-P", pool) for name, pool in _POOLS.items()]
        path = f"{_unpack_release(folder)}{os.pathsep}{_ROOT}"
        self.workers.append(
            self._worker("released", "-P", "prefork", "-Q", "common", PYTHONPATH=path)
        )
        self.beats = [
            self._host(f"beat{n}", "beat", "-S", "celery_redlock.beat:Scheduler")
            for n in range(_BEATS)
        ]

    def _worker(self, name, *arguments, **environment):
        usual = ("worker", "-n", f"{name}@chaos", "-c", "4", *_QUIET)
        return self._host(name, *usual, *arguments, **environment)

    def _host(self, name, *arguments, **environment):
        proxies = [self._stack.enter_context(Proxy(node.server.port, None)) for node in self.nodes]
        host = Host(name, arguments, self._folder, self._environment | environment, proxies)
        self._stack.callback(host.remove)
        host.start()
        return host
