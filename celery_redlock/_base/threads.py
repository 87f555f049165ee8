"""Background threads, with and without gevent's or eventlet's patches."""

import _thread
import functools
import importlib
import logging
import sys
import threading
import weakref
from collections.abc import Callable, Hashable
from typing import Any

log = logging.getLogger("celery_redlock")


def green_library() -> str | None:
    """Name the library that has turned this process's threads into greenlets, if any."""
    if (gevent := sys.modules.get("gevent.monkey")) and gevent.is_module_patched("threading"):
        return "gevent"
    if (eventlet := sys.modules.get("eventlet.patcher")) and eventlet.is_monkey_patched("thread"):
        return "eventlet"
    return None


def running_task() -> weakref.ref[Any] | None:
    """Refer to the running asyncio task, if any."""
    if (asyncio := sys.modules.get("asyncio")) and asyncio._get_running_loop():
        if task := asyncio.current_task():
            return weakref.ref(task)
    return None


def caller() -> Hashable:
    """Name the running thread, greenlet or asyncio task, without keeping it alive."""
    if task := running_task():
        return task
    greenlet = sys.modules.get("greenlet")
    if greenlet and (current := greenlet.getcurrent()).parent is not None:
        return id(current)
    return threading.get_ident()


def native(module: str, name: str) -> Any:
    """Return a standard-library function as it was before any patching."""
    return original(green_library(), module, name)


@functools.cache
def original(library: str | None, module: str, name: str) -> Any:
    """Like `native`, for a caller that knows the `green_library`."""
    if library == "gevent":
        return sys.modules["gevent.monkey"].get_original(module, name)
    if library == "eventlet":
        return getattr(sys.modules["eventlet.patcher"].original(module), name)
    return getattr(importlib.import_module(module), name)


def spawn(function: Callable[..., object], *args: object, name: str) -> threading.Thread:
    """Run `function` in a daemon thread, or a greenlet where threads are patched.

    `Thread.start` waits, and an interrupt can leave it half done. So a thread that lives only for
    that calls it, and this is safe under a mutex, in a signal handler and on an event loop.
    """
    thread = threading.Thread(target=function, args=args, name=f"redlock {name}", daemon=True)
    _thread.start_new_thread(_start, (thread,))
    return thread


def _start(thread: threading.Thread) -> None:
    try:
        thread.start()
    except RuntimeError:  # the system has no further thread to give, and the caller counts on one
        thread.run()


def spawn_native(
    function: Callable[..., object], *args: object, name: str
) -> threading.Thread | None:
    """Run `function` in a thread that no greenlet can starve. It must use no patched object."""
    if not green_library():
        return spawn(function, *args, name=name)
    native("_thread", "start_new_thread")(function, args)
    return None


def outlive(step: Callable[[], object]) -> None:
    """Take one step of a background loop that must go on whatever happens."""
    try:
        step()
    except Exception:
        log.exception("A background step failed and will be tried again")
