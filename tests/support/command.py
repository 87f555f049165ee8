"""The `celery` command, forked from a server that has imported Celery but not the library.

Imports are most of what it costs to start a worker, and the tests start hundreds.
"""

import multiprocessing
import os
import runpy
import sys

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    [
        __name__,
        *("celery.apps.worker", "celery.backends.redis", "celery.concurrency.prefork"),
        *("celery.worker.consumer", "celery.worker.components", "celery.worker.autoscale"),
        *(f"celery.bin.{name}" for name in ("amqp", "beat", "control", "multi", "worker")),
        *("_cffi_backend", "cffi.cparser", "kombu.matcher", "pytest"),
        *("flower.command", "kombu.transport.pyamqp", "kombu.transport.redis"),
    ]
)


def start(arguments, folder, environment, log):
    process = _SERVER.Process(target=_run, args=(arguments, folder, environment, log))
    process.start()
    return process


def _run(arguments, folder, environment, log):
    os.setpgid(0, 0)
    multiprocessing.current_process().name = "MainProcess"
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    if {"gevent", "eventlet"} & set(arguments):  # they must patch before those imports
        os.execv(sys.executable, [sys.executable, "-m", "celery", *arguments])
    sys.path[:0] = environment["PYTHONPATH"].split(os.pathsep)
    sys.argv[1:] = arguments
    runpy.run_module("celery", run_name="__main__", alter_sys=True)
