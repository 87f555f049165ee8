"""What `celery -A` loads in a worker or a beat."""

import os

from celery import signals

from .app import build

app = build(*(os.environ[f"CHAOS_{name}"] for name in ("FOLDER", "BROKER", "STORE", "NODES")))
app.set_default()


@signals.worker_ready.connect
@signals.beat_init.connect
def _announce(**_):
    app.witness.open(os.environ["CHAOS_HOST"])
