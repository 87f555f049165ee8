import json
import logging
import re

import pytest

from ..examples.pages import code_in
from ..support.site import results
from ..support.waiting import until


@pytest.fixture
def logged(caplog):
    """Return a function that lists a task's records, as the docs' formatter writes them."""
    exec(code_in("observe-locks")[1], page := {})
    caplog.set_level(logging.DEBUG, "celery_redlock")

    def logged(task):
        records = [record for record in caplog.records if record.name == "celery_redlock"]
        lines = [json.loads(page["JsonFormatter"]().format(record)) for record in records]
        return [line for line in lines if line.get("task") == task.name]

    return logged


def facts(line):
    return [line[name] for name in ("level", "action", "task_id", "keys")]


def test_waiting_is_a_debug_record(shop, logged):
    task = shop.task("job")
    with shop.rival(7, leaves=lambda: logged(task)):
        task.apply([7], task_id="one").get()
    assert facts(logged(task)[0]) == ["DEBUG", "waiting", "one", ["account:7"]]


def test_a_drop_is_routine_and_names_the_holder(shop, logged):
    task = shop.task("job", lock_conflict="drop")
    with shop.rival(7):
        task.apply([7], task_id="one")
    assert facts(logged(task)[-1]) == ["INFO", "dropped", "one", ["account:7"]]
    assert "rival[rival-id]" in logged(task)[-1]["message"]


def test_a_loss_is_one_warning(shop, logged):
    task = shop.loser()
    task.apply([7], task_id="one")
    assert list(map(facts, logged(task))) == [["WARNING", "lost", "one", ["account:7"]]]


def test_a_worker_is_quiet_until_a_node_fails(site, servers):
    nodes = servers(3)
    conf = {
        "redlock_nodes": [node.url for node in nodes],
        "redlock_restart_guard": False,
        "worker_log_format": "<%(name)s %(levelname)s> %(message)s",
    }
    worker = site.declare(conf, job={"lock_key": "k"}).start(concurrency=2)
    calls = [site.job.delay(n, gate="go") for n in range(6)]
    site.witness.wait("waiting", 5)
    site.witness.open("go")
    results(calls)

    until(lambda: worker.logs().count("succeeded") == 6)
    assert not re.findall("<celery_redlock.*|<.* (?:WARNING|ERROR)>.*", worker.logs())

    nodes[0].kill()
    site.job.delay().get(30)
    until(
        lambda: re.search(f"<celery_redlock WARNING> .*not voting.*{nodes[0].port}", worker.logs())
    )
