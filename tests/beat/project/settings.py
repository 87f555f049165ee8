import os

SECRET_KEY = "test"
INSTALLED_APPS = ["django_celery_beat"]
DATABASES = {
    "default": {
        "ENGINE": "django.db.backends.sqlite3",
        "NAME": os.environ["TEST_DATABASE"],
        "OPTIONS": {
            "timeout": 20,
            # A transaction that reads and then writes would fail at once beside another writer.
            "transaction_mode": "IMMEDIATE",
            "init_command": "PRAGMA synchronous=OFF",
        },
    }
}
USE_TZ = True
TIME_ZONE = "UTC"

CELERY_BROKER_URL = os.environ["TEST_BROKER"]
CELERY_REDLOCK_PREFIX = CELERY_TASK_DEFAULT_QUEUE = os.environ["TEST_NAME"]
CELERY_BEAT_SCHEDULER = "celery_redlock.django:DatabaseScheduler"
CELERY_BEAT_MAX_LOOP_INTERVAL = 0.2
