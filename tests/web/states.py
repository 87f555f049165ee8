"""Constructed states, and an inspector that reports them."""

from collections import Counter
from dataclasses import replace

from celery_redlock.inspect import HolderState, KeyState, NodeHealth, QueueState, Report


def holder(**given):
    usual = HolderState("lease", "running", "shop.settle", "id-1", "w1@web1", 41, 12, 25, 1, 3)
    return replace(usual, **given)


def key(name="k", *holders, **given):
    return replace(KeyState(name, holders, 0, 0.0, 0.0), **given)


def node(address="redis://a:6379/0", **given):
    usual = NodeHealth(address, True, True, 0.0002, "7.0", "primary", 60, "noeviction", 0, (), None)
    return replace(usual, **given)


class Staged:
    """`fails` has, by a method's name, an error for it to raise or a function to call first."""

    def __init__(self):
        self.states, self.waiters, self.findings = [], {}, ()
        self.backlogs, self.healths = (QueueState("celery", 0, 0.0),), (node(),)
        self.fails, self.calls = {}, Counter()

    def keys(self):
        return self._answer("keys", [replace(state, first=None) for state in self.states])

    def key(self, name):
        return self._answer("key", next((s for s in self.states if s.key == name), key(name)))

    def waiter(self, task_id):
        return self._answer("waiter", self.waiters.get(task_id))

    def queues(self):
        return self._answer("queues", self.backlogs)

    def nodes(self):
        return self._answer("nodes", self.healths)

    def doctor(self):
        return self._answer("doctor", Report(True, self.healths, (), {}, self.findings))

    def _answer(self, method, value):
        self.calls[method] += 1
        if isinstance(fault := self.fails.get(method), Exception):
            raise fault
        if fault:
            fault()
        return value
