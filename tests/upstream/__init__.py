"""Celery's own integration tests, with `LockedTask` as the default task class."""
