"""The calls that are sent while the faults go on."""

from typing import NamedTuple

from celery_redlock import locked
from celery_redlock._base.clock import now

from .app import TTL

_SHARES = {
    "settle": 30,
    "transfer": 10,
    "pooled": 12,
    "reindex": 8,
    "export": 8,
    "event": 20,
    "reader": 6,
    "metered": 3,
    "workflow": 3,
}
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
    if task == "workflow":
        key, step = f"import:{dice.randrange(2)}", app.tasks["step"].si
        workflow = locked(step(key) | step(key) | step(key, last=True), key)
        return Call(task, [key], now(), workflow.delay().id, False)
    if task in ("settle", "transfer", "reader"):
        keys, longest = dice.sample(_ACCOUNTS, 2 if task == "transfer" else 1), 0.03
    elif task == "event":
        keys, longest = [f"customer:{dice.randrange(3)}"], 0.03
    else:
        keys, longest = [task], 0.15
    return send(app, task, keys, length=dice.random() * longest)
