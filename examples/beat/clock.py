"""Periodic jobs with no single point of failure. In this folder, start a worker and two beats.

    celery -A clock worker
    celery -A clock beat -l info
    celery -A clock beat -l info

The worker prints one tick a second. Kill either beat, and it still does.
"""

import os
import time

from celery import Celery

from celery_redlock import LockedTask, SingletonTask

app = Celery("clock", broker=os.environ.get("REDIS_URL", "redis://localhost:6379/0"))
app.conf.beat_scheduler = "celery_redlock.beat:Scheduler"
app.conf.beat_schedule = {
    "tick": {"task": "clock.tick", "schedule": 1},
    "report": {"task": "clock.report", "schedule": 1},
}


@app.task(base=LockedTask, bind=True)
def tick(self):
    """Runs once for each tick, even if a beat dies just as it sends one."""
    print(f"tick {self.request.id}")


@app.task(base=SingletonTask)
def report():
    """Outlasts its interval. The ticks that come meanwhile are skipped."""
    print("report begins")
    time.sleep(2.5)
    print("report ends")
