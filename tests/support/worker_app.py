"""What `celery -A` loads in a test's worker."""

import os
import pickle
from pathlib import Path

from .app import build

folder = Path(os.environ["TEST_SITE"])
conf, tasks, sabotage = pickle.loads((folder / "site.pickle").read_bytes())
exec(sabotage)  # removes a guard, where a test shows that the guard is needed
app = build(folder, conf, tasks)
app.set_current()
