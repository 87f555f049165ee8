import json

import pytest

from ..support.site import results


@pytest.mark.parametrize("provider", ["inherited", "own"])
def test_every_child_reports_its_own_counts_once(site, servers, provider):
    nodes = servers(3)
    nodes[0].kill()  # so the main process has errors of its own before it forks
    conf = {"redlock_nodes": [node.url for node in nodes], "redlock_restart_guard": False}
    setup = f"from tests.observing.exporting import install; install({provider!r})"
    site.declare(conf, setup, job={"lock_key": "k"})
    worker = site.start(concurrency=2, args=["--max-tasks-per-child=3"])

    calls = [site.job.delay(n, gate="go") for n in range(6)]
    site.witness.wait("waiting")
    site.witness.open("go")
    results(calls)
    worker.container.kill("SIGTERM")
    assert worker.container.exit_code() == 0

    reports = {int(f.stem): json.loads(f.read_text()) for f in site.folder.glob("*.metrics")}

    def total(pid, name, field):
        return sum(point[field] for point in reports[pid]["points"] if point["name"] == name)

    assert len({event.pid for event in site.witness.events()}) > 2  # a child was replaced
    assert sum(total(pid, "redlock.hold.duration", "count") for pid in reports) == 6
    assert total(worker.container.pid, "redlock.node.errors", "value") > 0
    for pid, report in reports.items():
        runs, waits = (len(site.witness.events(what, pid=pid)) for what in ("start", "waiting"))
        assert total(pid, "redlock.wait.duration", "count") == runs
        assert total(pid, "redlock.hold.duration", "count") == runs
        assert total(pid, "redlock.conflicts", "value") == waits
        assert total(pid, "redlock.node.errors", "value") <= report["failures"]
        maker = pid if provider == "own" else worker.container.pid
        assert {point["resource"]["made.by"] for point in report["points"]} == {maker}
