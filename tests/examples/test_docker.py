"""The Compose file, without a Docker engine: its `config`, and its commands as local processes."""

import re
import shutil
import subprocess
import sys
from itertools import pairwise

import pytest
import yaml

from celery_redlock.testing.servers import reserved_port

from ..support.processes import ROOT
from ..support.waiting import need, until
from .programs import Program, environment, run

NODES = [f"node{number}" for number in range(1, 6)]
APPS = ["worker1", "worker2", "beat1", "beat2"]


@pytest.fixture(scope="module")
def services():
    plugin = [shutil.which("docker"), "compose"]
    found = plugin[0] and not subprocess.call([*plugin, "version"], stderr=subprocess.DEVNULL)
    compose = plugin if found else [need("docker-compose")]
    return yaml.safe_load(run(ROOT / "docker", *compose, "-f", "compose.yaml", "config"))[
        "services"
    ]


def test_every_service_has_a_health_check_and_is_neither_root_nor_published(services):
    assert sorted(services) == sorted([*NODES, "broker", *APPS])
    recipe = (ROOT / "docker" / "Dockerfile").read_text()
    for name, service in services.items():
        user = re.findall(r"^USER (.+)", recipe, re.MULTILINE)[-1] if name in APPS else None
        assert service.get("user", user) not in (None, "root", "0")
        assert service["healthcheck"]["test"][0] == "CMD"
        assert "ports" not in service


def test_the_image_copies_only_files_that_exist(services):
    build = services["worker1"]["build"]
    assert (ROOT / "docker" / build["context"]).resolve() == ROOT.resolve()
    copies = re.findall(r"^COPY (.+) \S+$", (ROOT / build["dockerfile"]).read_text(), re.MULTILINE)
    sources = " ".join(copies).split()
    assert "docker/tasks.py" in sources
    assert [source for source in sources if not (ROOT / source).exists()] == []


class Loopback:
    """Runs the services here. Only host names and ports differ from the file's."""

    def __init__(self, services, folder, stack):
        self._services, self._folder, self._stack = services, folder, stack
        self._ports = {name: stack.enter_context(reserved_port()) for name in [*NODES, "broker"]}
        shutil.copy(ROOT / "docker" / "tasks.py", folder)

    def start(self, name):
        command = self._local(self._services[name]["command"])
        if name in self._ports:
            (data := self._folder / name).mkdir()
            command += ["--bind", "127.0.0.1", "--port", str(self._ports[name]), "--dir", data]
        elif "worker" in command:
            command += ["--hostname", f"{name}@test"]
        program = Program(self._folder, *command, name=name, **self._env(name))
        return self._stack.enter_context(program)

    def is_healthy(self, name):
        command = self._local(self._services[name]["healthcheck"]["test"][1:])
        if name in self._ports:
            command[1:1] = ["-h", "127.0.0.1", "-p", str(self._ports[name])]
        check = subprocess.run(
            command,
            cwd=self._folder,
            env=environment(**self._env(name)),
            capture_output=True,
            text=True,
            check=False,
        )
        assert "Traceback" not in check.stderr, check.stderr
        assert "No such command" not in check.stderr, check.stderr
        return check.returncode == 0

    def _local(self, command):
        program, *rest = command
        return [sys.executable, "-m", *command] if program == "celery" else [need(program), *rest]

    def _env(self, name):
        return {
            variable: re.sub(r"(\w+):6379", lambda at: f"127.0.0.1:{self._ports[at[1]]}", text)
            for variable, text in self._services[name].get("environment", {}).items()
        }


@pytest.mark.timeout(240)
@pytest.mark.wide
def test_the_commands_work_together_as_local_processes(services, tmp_path, stack):
    here = Loopback(services, tmp_path, stack)
    running = {name: here.start(name) for name in [*NODES, "broker"]}
    until(lambda: all(map(here.is_healthy, running)))
    running |= {name: here.start(name) for name in APPS}

    def reports():
        logs = running["worker1"].logs() + running["worker2"].logs()
        return re.findall(r"\[([-\d :,]+): INFO.*\[(\S+)\]: Report (begins|ends)", logs)

    until(lambda: len(reports()) >= 4, 90)
    until(lambda: here.is_healthy("worker1"))

    for name in ("node1", "node2", "beat1"):
        running[name].kill_everything()
    so_far = len(reports())
    until(lambda: len(reports()) >= so_far + 4, 60)
    assert not here.is_healthy("node1")
    until(lambda: here.is_healthy("beat2"))

    spans = {}
    for at, task_id, _ in reports():
        spans.setdefault(task_id, []).append(at)
    assert max(map(len, spans.values())) == 2  # no tick ran twice
    ended = sorted(span for span in spans.values() if len(span) == 2)
    assert all(earlier[1] <= later[0] for earlier, later in pairwise(ended))

    running["node3"].kill_everything()
    assert not here.is_healthy("worker1")
