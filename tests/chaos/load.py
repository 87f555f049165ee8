"""The calls that are sent while the faults go on."""

import math
from functools import partial
from typing import NamedTuple

from celery_redlock import locked
from celery_redlock._base.clock import now

from .app import TTL

_SHARES = {
    "settle": 28,
    "transfer": 10,
    "pooled": 12,
    "reindex": 8,
    "export": 8,
    "event": 20,
    "reader": 6,
    "metered": 5,
    "workflow": 3,
}
_SLOW = 0.01
_ACCOUNTS = [f"account:{number}" for number in range(12)]


class Call(NamedTuple):
    task: str
    keys: list
    sent_at: float
    #: If it was collapsed, the id of the equal call.
    id: str
    collapsed: bool
    returned_at: float = math.inf
    #: From 0 to 2. The brokers count priorities in opposite directions.
    urgency: int = 0


def send(app, task, keys, urgency=0, **kwargs):
    sent_at = now()
    priority = 3 * (2 - urgency if app.conf.broker_url.startswith("redis") else urgency)
    result = app.tasks[task].apply_async([keys], kwargs, priority=priority)
    return Call(task, keys, sent_at, result.id, result.deduplicated, now(), urgency)


def send_any(app, dice):
    """Send one call. Keys are few, so that many calls wait."""
    (task,) = dice.choices(list(_SHARES), list(_SHARES.values()))
    if dice.random() < _SLOW:
        # These outlive their first lease, so that there is a holder for a fault to hit.
        length = dice.uniform(0.5, 2) * TTL
        return send(app, "settle", [f"slow:{dice.randrange(4)}"], length=length)
    if task == "workflow":
        key, sent_at = f"import:{dice.randrange(2)}", now()
        step = partial(app.tasks["step"].si, key, sent_at)
        workflow = locked(step(1) | step(2) | step(3), key)
        return Call(task, [key], sent_at, workflow.delay().id, False)
    if task in ("settle", "transfer", "reader"):
        keys, longest = dice.sample(_ACCOUNTS, 2 if task == "transfer" else 1), 0.03
    elif task == "event":
        keys, longest = [f"customer:{dice.randrange(3)}"], 0.03
    else:
        keys, longest = [task], 0.15
    return send(app, task, keys, dice.choice([0, 0, 1, 2]), length=dice.random() * longest)
