"""A noisy tenant cannot delay a quiet one. It starts its own Redis and worker."""

import os
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path

from celery import Celery

from celery_redlock import Limit, LockedTask, Rate
from celery_redlock.inspect import Inspector
from celery_redlock.testing import RedisServer

SEATS = {"free": 2, "paid": 10}

app = Celery("tenants")


@app.task(
    base=LockedTask,
    name="import_feed",
    lock_keys=[
        Limit("tenant:{tenant}", lambda plan: SEATS[plan]),
        Limit("imports", 3),
        Rate("crm:{tenant}", "10/s"),
    ],
)
def import_feed(tenant, plan):
    began = time.time()
    time.sleep(0.2)
    return began


def main():
    with RedisServer() as redis, ExitStack() as stack:
        os.environ.update(CELERY_BROKER_URL=redis.url, CELERY_RESULT_BACKEND=redis.url)
        command = [sys.executable, "-m", "celery", "-q", "-A", "tenants", "worker", "-c", "4"]
        worker = stack.enter_context(subprocess.Popen(command, cwd=Path(__file__).parent))
        stack.callback(worker.terminate)
        import_feed.delay("first", "free").get(60)

        for _ in range(500):
            import_feed.apply_async(["noisy", "paid"], ignore_result=True)
        inspector = Inspector(app)
        while redis.client.llen("celery"):  # the burst passes through the queue first
            time.sleep(0.05)
        for _ in range(3):
            sent = time.time()
            waited = import_feed.delay("quiet", "free").get(60) - sent
            print(
                f"The quiet tenant waited {waited:.2f} s beside a backlog of {inspector.backlog()}"
            )


if __name__ == "__main__":
    main()
