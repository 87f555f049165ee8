"""`celery redlock web`, on real servers."""

import re
import socket
import sys
from urllib.error import HTTPError

import psutil
import pytest
from celery import Celery

from celery_redlock.inspect import Inspector

from ..examples.programs import Program
from ..examples.test_demo import alive
from ..operating.command import for_site, redlock
from ..support.processes import ROOT
from ..support.waiting import until
from .reading import fetch, gauges, words


def address(program):
    return re.search(r"Serving (\S+)", program.says("until Ctrl-C").logs())[1]


def app_on(nodes, broker="memory://"):
    app = Celery("shop", set_as_current=False, broker=broker)
    app.conf.update(redlock_nodes=nodes, redlock_restart_guard=False)
    return app


@pytest.mark.parametrize("broker", ["redis", "rabbitmq"])
def test_it_shows_a_real_backlog_on_loopback_without_arguments(site, stack):
    site.declare(job={"lock_key": "k"}).launch(concurrency=1)
    command = for_site(site, "redlock", "web", "--port=0", "--interval=0.1", "--allow-host=ops")
    given = {"PYTHONPATH": str(ROOT), "TEST_SITE": str(site.folder)}
    web = stack.enter_context(Program(site.folder, *command["args"], **given))
    url, queue = address(web), site.app.conf.task_default_queue
    (listening,) = [c for c in psutil.Process(web.pid).net_connections() if c.status == "LISTEN"]
    assert listening.laddr.ip == "127.0.0.1"
    with site.locks.lock("k", wait=30):
        calls = [site.job.delay("s3cret") for _ in range(3)]
        until(lambda: Inspector(site.app).backlog() == 3, 60)
        until(lambda: "k held 3 " in words(fetch(url)))
        until(lambda: gauges(fetch(f"{url}metrics"))["redlock_backlog", queue] == 3)
        assert gauges(fetch(f"{url}metrics"))["redlock_oldest_wait_seconds", queue] > 0
        until(lambda: "This call waits for k" in words(fetch(f"{url}?q={calls[2].id}")))
        until(lambda: "-A tests.support.worker_app redlock purge k" in fetch(f"{url}?key=k"))
        for view in ("", "?key=k", f"?q={calls[2].id}", "metrics"):
            assert "s3cret" not in fetch(url + view, Host="ops")
    until(lambda: gauges(fetch(f"{url}metrics"))["redlock_backlog", queue] == 0)
    with pytest.raises(HTTPError, match="400"):
        fetch(url, Host="other.example")
    web.kill("SIGINT")
    assert web.exit_code() == 0
    assert "Traceback" not in web.logs()


def test_it_outlives_an_outage_and_shows_no_password(servers, read):
    (server,) = servers(1, "requirepass hunter2")
    url = server.url.replace("//", "//:hunter2@")
    reader = read(app_on(url, url))

    def page():
        assert "hunter2" not in reader.look().get("/").text + reader.get("/metrics").text
        return reader.page()

    until(lambda: "No key is in use" in page())
    server.kill()
    assert "The lock nodes cannot be read" in page()
    assert "The broker cannot be read" in page()
    server.start()
    until(lambda: "cannot be read" not in page())


@pytest.fixture
def busy_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        yield str(listener.getsockname()[1])


@pytest.mark.parametrize(
    ("nodes", "options", "message"),
    [
        ("memory://", [], "Cannot listen on 127.0.0.1"),
        ("memory://", ["--allow-host", "https://ops"], "without scheme or port"),
        (None, [], "Set redlock_nodes"),
    ],
)
def test_what_cannot_be_served_is_explained(busy_port, nodes, options, message):
    outcome = redlock(app_on(nodes), "web", "--port", busy_port, *options)
    assert outcome.code == 78
    assert message in outcome.err


def test_without_the_extra_it_names_the_extra(busy_port, monkeypatch):
    for name in ("celery_redlock.web", "celery_redlock.web.server"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setitem(sys.modules, "waitress", None)
    outcome = redlock(app_on("memory://"), "web", "--port", busy_port)
    assert outcome.code == 78
    assert "`web` extra" in outcome.err


@pytest.mark.wide
def test_the_live_example_fills_the_page_and_leaves_nothing_behind(tmp_path, servers):
    command = [sys.executable, ROOT / "examples" / "demo_web.py", "--port=0", "--interval=0.2"]
    with Program(tmp_path, *command, PYTHONPATH=str(ROOT)) as demo:
        url = address(demo)
        until(lambda: "imports full" in words(fetch(url)), 60)
        family = psutil.Process(demo.pid).children(recursive=True)
        demo.kill("SIGINT")
        assert demo.exit_code() == 1
        until(lambda: not alive(family))
