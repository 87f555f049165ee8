"""Sets Django up, but only in the scenarios' own process."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest

if os.environ.get("DJANGO_SETTINGS_MODULE") == f"{__package__}.settings":
    import django
    from django.core.management import call_command

    django.setup()
    for database in ("default", "other"):
        call_command("migrate", run_syncdb=True, database=database, verbosity=0)


@pytest.fixture(autouse=True)
def _one_account():
    from .models import Account
    from .tasks import reads

    reads.clear()
    for database in ("default", "other"):
        Account.objects.using(database).all().delete()
        Account.objects.using(database).create(pk=1)


@pytest.fixture
def elsewhere():
    """Start a call in another thread, and so on other connections."""
    from django.db import connections

    def call(function, *args):
        try:
            return function(*args)
        finally:
            connections.close_all()

    with ThreadPoolExecutor(2) as pool:
        yield lambda *given: pool.submit(call, *given)
