"""The app that the Compose file runs. Celery itself reads `CELERY_BROKER_URL`."""

import os
import time

from celery import Celery
from celery.utils.log import get_task_logger

from celery_redlock import SingletonTask, current_lease

app = Celery("tasks")
app.conf.redlock_nodes = os.environ["REDLOCK_NODES"]
app.conf.beat_schedule = {"report": {"task": "tasks.report", "schedule": 2}}
log = get_task_logger(__name__)


@app.task(base=SingletonTask)
def report():
    """Run once for each tick, though two beats send ticks and two workers take them."""
    log.info("Report begins with token %d", current_lease().token)
    time.sleep(0.5)
    log.info("Report ends")
