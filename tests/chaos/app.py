"""The tasks under chaos. Workers and the driver build the same app, on either version."""

import json
import os
import time
import uuid

from celery import Celery, current_app
from kombu import Exchange, Queue

import celery_redlock
from celery_redlock import LockedTask, LockLost, SingletonTask, current_lease, signals
from celery_redlock._base.clock import now

from ..support.witness import Witness
from . import transport
from .store import Store

#: Whether this process has version 0.1 of the library.
_RELEASED = not hasattr(celery_redlock, "Rate")
#: Every worker reads the first. The second is for what version 0.1 cannot do.
QUEUES = (
    Queue("common", Exchange("common"), "common", max_priority=9),
    Queue("new", Exchange("chaos", "topic"), "new.#", max_priority=9),
)
TTL = 3.0
#: Short, so that waiting and long bodies meet redeliveries all the time.
VISIBILITY_TIMEOUT = 5.0
UNIQUE_TTL = 3.0
HEARTBEAT = 3
#: Done marks last longest.
RETENTION = VISIBILITY_TIMEOUT + UNIQUE_TTL
POOL_LIMIT = 3
RATE, RATE_PERIOD = 4, 1.0
#: The witness's limit for the holders that have none.
_ANY = 10_000
_PULSE = 0.05
_TICK = 0.5

_OPTIONS = {
    "settle": {"lock_key": "{keys[0]}"},
    "transfer": {"lock_keys": ["{keys[0]}", "{keys[1]}"]},
    "pooled": {"lock_key": "{keys[0]}", "lock_limit": POOL_LIMIT},
    "reindex": {"lock_key": "{keys[0]}", "lock_unique": "until_start", "lock_unique_key": ["keys"]},
    "export": {"lock_key": "{keys[0]}", "lock_unique": "until_done", "lock_unique_key": ["keys"]},
    "report": {"lock_key": "{keys[0]}", "base": SingletonTask},
    # An interrupted body would never get as far as its stale write.
    "sleeper": {"lock_key": "{keys[0]}", "lock_lost": "continue"},
}
_NEW_OPTIONS = (
    {}
    if _RELEASED
    else {
        "event": {"lock_key": "{keys[0]}", "lock_ordered": True},
        "reader": {"lock_key": celery_redlock.Shared("{keys[0]}")},
        "metered": {"lock_key": celery_redlock.Rate("{keys[0]}", (RATE, RATE_PERIOD))},
    }
)


def body(self, keys, length=0.0, gate=None):
    """Take a token, work for `length` seconds or until `gate` opens, and write to the store."""
    witness, lease, run = self.app.witness, current_lease(), uuid.uuid4().hex[:12]
    limit = _ANY if self.name in ("reader", "metered") else self.lock_limit
    self.request.run = run
    witness.note(
        "start",
        run=run,
        task=self.name,
        id=self.request.id,
        message=f"{self.request.retries}:{json.loads(self.request.redlock)['nonce']}",
        keys=keys,
        limit=limit,
        interruptible=self.lock_lost == "interrupt",
        host=self.request.hostname.partition("@")[0],
        asked_at=self.request.asked_at,
        waited=self.request.waited,
    )

    def pulse(event, **facts):
        # The clock is read first: a lease that is held afterwards was held at that moment.
        witness.note(event, run=run, at=now(), held=lease.held, **facts)

    outcome = "error"
    try:
        token = lease.token if limit == 1 else None
        end = now() + length
        while now() < end or (gate and not witness.is_open(gate)):
            pulse("alive")
            time.sleep(_PULSE if gate else min(_PULSE, max(end - now(), 0)))
        if token is not None and not self.app.store.write(keys, token, run):
            raise LockLost("The store has seen a later token")
        outcome = "done"
    except LockLost:
        outcome = "lost"
        raise
    finally:
        pulse("end", outcome=outcome)


def step(self, key, sent_at, number):
    """A plain task in a locked workflow of three."""
    request = self.request
    self.app.witness.note(
        "step",
        number=number,
        key=key,
        sent_at=sent_at,
        token=current_lease().token,
        host=request.hostname.partition("@")[0],
        redelivered=bool(request.delivery_info["redelivered"]),
        done=number == 3 and request.id,
    )


def _once_it_is_given_up(task_id, **_):
    current_app.witness.note("vanished", id=task_id)


if not _RELEASED:
    signals.lock_vanished.connect(_once_it_is_given_up)


@signals.lock_acquired.connect
def _once_it_is_granted(sender, lease, waited, **_):
    sender.request.asked_at = (lease._card.bid if _RELEASED else lease._entry.attempt).began
    sender.request.waited = waited > 0


@signals.lock_released.connect
def _once_it_has_left_its_mark(sender, **_):
    if run := sender.request.get("run"):
        sender.app.witness.note("released", run=run)


def _route(name, *_, **__):
    if name in _OPTIONS:  # version 0.1 loses waiters that come by a topic on Redis
        return {"queue": "common"}
    return {"queue": "new", "exchange": "chaos", "routing_key": f"new.{name}"}


def build(folder, broker_url, store_url, nodes):
    if not _RELEASED and (sabotage := os.environ.get("CHAOS_SABOTAGE")):
        exec(sabotage, {})
    app = Celery("chaos", set_as_current=False)
    if broker_url.startswith("redis"):
        app.conf.broker_transport = f"{transport.__name__}:Transport"
    app.conf.update(
        broker_url=broker_url,
        broker_transport_options={
            "visibility_timeout": VISIBILITY_TIMEOUT,
            "confirm_publish": True,
        },
        broker_heartbeat=HEARTBEAT,
        broker_connection_max_retries=None,
        task_queues=QUEUES,
        task_routes=[_route],
        task_default_queue="common",
        result_backend=f"{store_url}/1",
        task_ignore_result=True,
        task_store_errors_even_if_ignored=True,
        # Without these two Celery itself gives up a started task whose process is killed.
        task_acks_late=True,
        task_reject_on_worker_lost=True,
        worker_enable_remote_control=False,
        worker_lost_wait=1.0,
        worker_proc_alive_timeout=60.0,
        redlock_nodes=nodes,
        redlock_ttl=TTL,
        # The guard that remote nodes get. On loopback it is shorter, as no holder can be cut off.
        redlock_restart_guard=TTL,
        redlock_unique_ttl=UNIQUE_TTL,
        beat_schedule={"report": {"task": "report", "schedule": _TICK, "args": [["report"], 0.2]}},
    )
    app.witness, app.store = Witness(folder), Store(f"{store_url}/2")
    retrying = {"autoretry_for": (LockLost,), "max_retries": None, "default_retry_delay": 0}
    for name, options in (_OPTIONS | _NEW_OPTIONS).items():
        app.task(name=name, bind=True, shared=False, **{"base": LockedTask, **retrying, **options})(
            body
        )
    app.task(step, name="step", bind=True, shared=False)
    return app
