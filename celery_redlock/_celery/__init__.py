"""Celery: the task classes, and their part in the producer and in the worker."""
