"""django-tenants with tenant-schemas-celery, in a process of its own. No query is made."""

import sys
import time
from types import SimpleNamespace

import django
from django.conf import settings

settings.configure(
    DATABASES={"default": {"ENGINE": "django_tenants.postgresql_backend", "NAME": "unused"}},
    DATABASE_ROUTERS=["django_tenants.routers.TenantSyncRouter"],
    INSTALLED_APPS=["django_tenants", "django.contrib.contenttypes"],
    SHARED_APPS=["django_tenants"],
    TENANT_APPS=["django.contrib.contenttypes"],
    TENANT_MODEL="contenttypes.ContentType",
)
django.setup()

from celery.contrib.testing.worker import start_worker  # noqa: E402
from django.db import connection  # noqa: E402
from django_tenants.utils import schema_context  # noqa: E402
from tenant_schemas_celery.app import CeleryApp  # noqa: E402
from tenant_schemas_celery.scheduler import TenantAwareScheduler  # noqa: E402
from tenant_schemas_celery.task import TenantTask  # noqa: E402

from celery_redlock import LockedTask, SingletonTask  # noqa: E402
from celery_redlock.beat import RedlockSchedulerMixin  # noqa: E402

TENANTS = ["a", "b", "c"]
TenantTask.get_tenant_for_schema = classmethod(lambda _, schema_name: Tenant(schema_name))
app = CeleryApp(broker=sys.argv[1], backend=sys.argv[1])
app.conf.beat_schedule = {"tick": {"task": "tick", "schedule": 0.5}}
ticks = []


class Tenant(SimpleNamespace):
    def __init__(self, schema_name):
        self.schema_name = schema_name


class Scheduler(RedlockSchedulerMixin, TenantAwareScheduler):
    @classmethod
    def get_queryset(cls):
        rows = SimpleNamespace(values_list=lambda *_, **__: TENANTS)
        return SimpleNamespace(exclude=lambda **_: rows)


@app.task(base=SingletonTask)
def report():
    return connection.schema_name


@app.task(base=LockedTask, name="tick", bind=True)
def tick(self):
    ticks.append((connection.schema_name, self.request.id))


def send(name):
    with schema_context(name):
        return report.delay()


calls = [send(name) for name in TENANTS]
assert [send(name).id for name in TENANTS] == [call.id for call in calls]
assert report.delay_on_commit

scheduler = Scheduler(app)
while not app.connection().default_channel.client.llen("celery") > len(TENANTS):
    time.sleep(scheduler.tick())

with start_worker(app, pool="threads", concurrency=3, perform_ping_check=False):
    assert [call.get(30, disable_sync_subtasks=False) for call in calls] == TENANTS
    end = time.monotonic() + 30
    while len(ticks) < len(TENANTS) and time.monotonic() < end:
        time.sleep(0.01)
assert sorted(name for name, _ in ticks) == TENANTS, ticks
assert len({task_id for _, task_id in ticks}) == len(TENANTS)
