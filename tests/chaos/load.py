"""The calls that are sent while the faults go on."""

from typing import NamedTuple

from celery_redlock._base.clock import now

from .app import TTL

_SHARES = {"settle": 45, "transfer": 15, "pooled": 20, "reindex": 10, "export": 10}
_ACCOUNTS = [f"account:{number}" for number in range(12)]


class Call(NamedTuple):
    task: str
    keys: list
    sent_at: float
    #: If it was collapsed, the id of the equal call.
    id: str
    collapsed: bool


def send(app, task, keys, **kwargs):
    sent_at = now()
    result = app.tasks[task].delay(keys, **kwargs)
    return Call(task, keys, sent_at, result.id, result.deduplicated)


def send_any(app, dice):
    """Send one call. Keys are few, so that many calls wait."""
    (task,) = dice.choices(list(_SHARES), list(_SHARES.values()))
    if dice.random() < 0.01:
        # These outlive their first lease, so that there is a holder for a fault to hit.
        length = dice.uniform(0.5, 2) * TTL
        return send(app, "settle", [f"slow:{dice.randrange(4)}"], length=length)
    if task in ("settle", "transfer"):
        keys, longest = dice.sample(_ACCOUNTS, 1 if task == "settle" else 2), 0.03
    else:
        keys, longest = [task], 0.15
    return send(app, task, keys, length=dice.random() * longest)
