"""A web server such as uWSGI forks from C, and runs none of Python's hooks."""

import json
import subprocess
import sys

import pytest

from ..support.looking import await_guards
from ..support.processes import ROOT
from ..support.proxy import Proxy
from ..support.witness import Witness

PROGRAM = """
import json, os, sys
from celery import Celery
from tests.support.witness import Witness

os.register_at_fork = lambda **_: None
from celery_redlock import LockedTask, Redlock

url, prefix, folder, used, first = sys.argv[1:]
app, witness = Celery(broker="memory://"), Witness(folder)
app.conf.update(redlock_nodes=url, redlock_prefix=prefix)
locks = Redlock.for_app(app)
kept = locks.lock("kept", wait=30).__enter__() if used == "used" else None

@app.task(base=LockedTask, lock_unique="until_done")
def job(n): ...

def serve(n):
    if kept:
        kept.release()
    steps = {"send": lambda: job.delay(n).id, "lock": lambda: locks.try_lock("k")}
    done = {name: steps[name]() for name in sorted(steps, key=first.__ne__)}
    link = locks._locker.quorum.transport().nodes.all[0].link
    port = link._socket.getsockname()[1]
    witness.note("served", id=done["send"], granted=bool(done["lock"]), port=port)
    witness.wait("served", 2)

for n in range(2):
    if not os.fork():
        serve(n)
        os._exit(0)
    witness.wait("served", n + 1)
os.wait(), os.wait()
print(json.dumps(kept is None or locks.try_lock("kept") is None))
"""


@pytest.mark.parametrize("first", ["lock", "send"])
@pytest.mark.parametrize("parent", ["imported", "used"])
def test_children_share_no_name_link_or_lease(steady, connect, prefix, tmp_path, parent, first):
    await_guards(connect(steady[:1]))
    command = [sys.executable, "-c", PROGRAM, steady[0].url, prefix, tmp_path, parent, first]
    assert json.loads(subprocess.check_output(command, cwd=ROOT, timeout=90)) is True

    one, other = Witness(tmp_path).events("served")
    assert (one.granted, other.granted) == (True, False)
    assert one.id != other.id
    assert one.port != other.port


HOOKLESS = """
import os, sys
os.register_at_fork = lambda **_: None
from celery_redlock import LockTimeout, Redlock
from tests.support.waiting import until

locks = Redlock(sys.argv[1], prefix=sys.argv[2])
with locks.lock("k", wait=30):
    inherited = locks._locker.quorum.transport().nodes.all[0]
    if not os.fork():
        {child}
        os._exit(0)
    sys.exit(os.waitstatus_to_exitcode(os.wait()[1]))
"""


@pytest.mark.parametrize(
    ("patch", "child"),
    [
        ("", "import pytest; pytest.raises(LockTimeout, locks.lock('k', wait=0).__enter__)"),
        (
            "import gevent.monkey; gevent.monkey.patch_all()",
            "until(lambda: inherited.link is None, 10)",
        ),
    ],
    ids=["enters no lease", "has no greenlet that reads on"],
)
def test_a_child_that_has_not_locked_yet(steady, prefix, patch, child):
    command = [sys.executable, "-c", patch + HOOKLESS.format(child=child), steady[0].url, prefix]
    subprocess.run(command, cwd=ROOT, timeout=90, check=True)


#: A greenlet waits for a reply at the fork. The parent then blocks until the child has ended.
SLEEPS_THROUGH = """
import gevent.monkey; gevent.monkey.patch_all()
import os, posix, sys, time
os.register_at_fork = lambda **_: None
from celery_redlock import Redlock

locks = Redlock(sys.argv[1], prefix=sys.argv[2], ttl=600, restart_guard=False, node_timeout=10)
locks.try_lock("ready").release()
time.sleep(1)  # past the first sweep
asking = gevent.spawn(locks.try_lock, "taken")
time.sleep(0.002)  # a tenth of its round trip
if not (child := os.fork()):
    time.sleep(1)
    os._exit(0)
posix.waitpid(child, 0)
free = gevent.spawn(locks.try_lock, "free")
sys.exit(bool(asking.get()) or not free.get())
"""


def test_a_greenlet_that_sleeps_through_a_fork_takes_no_reply(steady, connect, prefix, stack):
    stack.enter_context(connect(steady[:1], ttl=600).lock("taken"))
    proxy = stack.enter_context(Proxy(steady[0].port, 0.01))
    command = [sys.executable, "-c", SLEEPS_THROUGH, proxy.url, prefix]
    subprocess.run(command, cwd=ROOT, timeout=90, check=True)


@pytest.mark.parametrize("pool", ["prefork", "gevent"])
def test_a_worker_starts_though_the_warning_about_forks_is_an_error(site, pool):
    strict = 'import warnings; warnings.filterwarnings("error", "This process .* multi-threaded")'
    site.declare({}, strict, job={}).start(pool)
    assert site.job.delay(7).get(30) == 7
