import re
import sys

from celery_redlock.testing.servers import reserved_port

from ..support.processes import ROOT
from ..support.waiting import until
from .programs import Program, ask, run, worker


def test_a_customers_events_are_applied_in_order_through_a_retry(example, redis, stack):
    folder, port = example("webhooks"), stack.enter_context(reserved_port())
    stack.enter_context(worker(folder, "hooks.celery", REDIS_URL=redis.url))
    serve = [sys.executable, "-m", "flask", "-A", "hooks", "run", "-p", str(port)]
    stack.enter_context(Program(folder, *serve, REDIS_URL=redis.url)).says("Running on")

    kinds = ["created", "paid", "shipped", "refunded"]
    for kind in kinds:
        ask(port, f"/customers/7/events?kind={kind}", b"")

    assert until(lambda: (seen := ask(port, "/customers/7/events"))[3:] and seen, 60) == kinds


def test_the_quiet_tenant_runs_while_the_noisy_ones_backlog_is_still_there(tmp_path):
    said = run(tmp_path, sys.executable, "-B", ROOT / "examples/tenants.py")
    backlogs = list(map(int, re.findall(r"backlog of (\d+)", said)))
    assert len(backlogs) == 3
    assert min(backlogs) > 200
