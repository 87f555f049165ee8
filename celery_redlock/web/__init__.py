"""A read-only page of locks and backlogs, and Prometheus gauges. It needs the `web` extra."""

from importlib.util import find_spec

if not (find_spec("flask") and find_spec("waitress")):
    raise ImportError("The page needs Flask and waitress: install celery-redlock's `web` extra.")

from .app import create_app
from .in_django import django_view

__all__ = ["create_app", "django_view"]
