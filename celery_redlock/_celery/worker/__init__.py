"""The worker's main process. All use of Celery's worker internals is in this package."""
