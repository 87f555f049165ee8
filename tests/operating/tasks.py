"""Tasks for apps that have no worker."""

from celery_redlock import LockedTask


def echo(key=0, other=0):
    return key


def declare(app, name="task", body=echo, base=LockedTask, **options):
    return app.task(body, name=name, base=base, shared=False, lazy=False, **options)
