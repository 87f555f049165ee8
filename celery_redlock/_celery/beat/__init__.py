"""Periodic tasks with any number of beats."""
