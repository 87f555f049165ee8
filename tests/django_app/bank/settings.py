import os

SECRET_KEY = "test"
INSTALLED_APPS = [__package__]
ROOT_URLCONF = f"{__package__}.views"
ALLOWED_HOSTS = ["testserver"]
DEFAULT_AUTO_FIELD = "django.db.models.BigAutoField"


def _database(name):
    if port := os.environ.get("TEST_POSTGRES"):
        where = {"HOST": "127.0.0.1", "PORT": port, "USER": "postgres", "NAME": name}
        return {"ENGINE": "django.db.backends.postgresql", **where}
    options = {"timeout": 30, "init_command": "PRAGMA synchronous=OFF"}
    path = f"{os.environ['TEST_FOLDER']}/{name}"
    return {"ENGINE": "django.db.backends.sqlite3", "NAME": path, "OPTIONS": options}


DATABASES = {"default": {**_database("bank"), "ATOMIC_REQUESTS": True}, "other": _database("other")}

CELERY_BROKER_URL = os.environ["TEST_BROKER"]
CELERY_TASK_ALWAYS_EAGER = CELERY_TASK_EAGER_PROPAGATES = True
CELERY_REDLOCK_PREFIX = "bank"
CELERY_REDLOCK_RESTART_GUARD = False
