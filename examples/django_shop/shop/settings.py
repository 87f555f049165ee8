import os
from datetime import timedelta
from pathlib import Path

INSTALLED_APPS = ["shop"]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": Path(__file__).parent.parent / "shop.sqlite3",
    }
}
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"

CELERY_BROKER_URL = os.environ.get("REDIS_URL", "redis://localhost:6379/0")

# All are optional. Without nodes, locks live in the broker's Redis.
CELERY_REDLOCK_NODES = os.environ.get("REDLOCK_NODES")
CELERY_REDLOCK_PREFIX = "shop"
CELERY_REDLOCK_TTL = timedelta(seconds=20)
