"""Talking to Redis. The only layer that knows redis-py."""
