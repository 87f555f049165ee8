"""What `celery -A` loads in a test's worker."""

import os
import pickle
from pathlib import Path

from celery import Celery

from .app import build

folder = Path(os.environ["TEST_SITE"])
conf, tasks, sabotage = pickle.loads((folder / "site.pickle").read_bytes())
exec(sabotage)  # removes a guard, where a test shows that the guard is needed
# A spawned child makes an app of its own, which gets only shared tasks and class attributes.
app = build(folder, conf, tasks, shared=True)
Celery.witness = app.witness
app.set_current()
