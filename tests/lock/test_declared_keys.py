"""A script touches only the keys that it is given. Proxies and some servers insist on that."""

import re
from concurrent.futures import ThreadPoolExecutor

from celery import Celery

from celery_redlock import Redlock, SingletonTask
from celery_redlock.inspect import Inspector

from ..operating.tasks import echo
from ..support.processes import ROOT
from ..support.waiting import until

KEYLESS = {"TIME", "PUBLISH"}


def test_every_command_in_the_source_names_a_key_that_came_from_keys():
    faulty = set()
    for file in ROOT.glob("celery_redlock/**/*.lua"):
        text = re.sub(r"--.*", "", file.read_text())
        # records.lua defines `state`, and its functions take a `key`.
        names = {"state", "key", "set"}
        shared = "".join(each.read_text() for each in file.parent.glob("*.lua"))
        for listed in re.findall(r"local ([\w, ]+) =\s+unpack\(KEYS", shared):
            names.update(listed.split(", "))
            text = text.replace(f"{listed} = unpack", "")
        spoilt = set()
        for left, right in re.findall(r"((?:\w+, )*\w+) = ([^\n]*)", text):
            for name, value in zip(left.split(", "), right.split(", "), strict=False):
                (names if re.fullmatch(r"KEYS\[\w+\]", value) else spoilt).add(name)
        for command, key in re.findall(r"(?:call|try)\('(\w+)', ([^,)]+)", text):
            given = key in names - spoilt or re.fullmatch(r"KEYS\[\w+\]", key)
            if not given and command not in KEYLESS:
                faulty.add(f"{file.name}: {command} {key}")
    assert not faulty


def use_everything(app):
    locks, inspector = Redlock.for_app(app), Inspector(app)
    leases = [locks.try_lock("a", "b", limit=3) for _ in range(3)]
    with ThreadPoolExecutor() as pool:
        waiter = pool.submit(lambda: locks.lock("a", limit=3, wait=30).__enter__())
        until(lambda: inspector.key("a").in_line)
        leases.pop().release()
        leases.append(waiter.result())
    deadline = leases[-1]._entry.deadline
    until(lambda: leases[-1]._entry.deadline > deadline)
    for lease in leases:
        lease.release()
    with locks.lock("c") as lease:
        assert lease.token
    app.task(echo, name="once", base=SingletonTask, shared=False).delay()
    inspector.doctor()


def test_the_server_sees_no_script_touch_another(servers):
    (node,) = servers(1)
    app = Celery(set_as_current=False, broker="memory://")
    app.conf.update(redlock_nodes=node.url, redlock_ttl=12, redlock_restart_guard=False)
    with node.client.monitor() as monitor:
        use_everything(app)
        node.client.echo("end")
        declared, touched = [], 0
        while (line := monitor.connection.read_response().decode()) and '"ECHO"' not in line:
            command, *words = re.findall(r'"((?:[^"\\]|\\.)*)"', line)
            if command == "EVALSHA":
                declared = words[2 : 2 + int(words[1])]
            elif " lua] " in line and command not in KEYLESS:
                assert words[0] in declared, line
                touched += 1
    assert touched > 50
