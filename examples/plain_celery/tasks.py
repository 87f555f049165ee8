"""Start `celery -A tasks worker` in this folder, then run `python tasks.py`."""

import os
import time

from celery import Celery
from redis import Redis

from celery_redlock import LockedTask, SingletonTask

REDIS_URL = os.environ.get("REDIS_URL", "redis://localhost:6379/0")

app = Celery("tasks", broker=REDIS_URL, backend=REDIS_URL)  # locks live in the broker's Redis
bank = Redis.from_url(REDIS_URL)


@app.task(base=LockedTask, lock_key="account:{account_id}")
def deposit(account_id, amount):
    """One at a time for each account. The others wait their turn, and all of them run."""
    balance = int(bank.get(f"balance:{account_id}") or 0) + amount
    time.sleep(0.1)
    bank.set(f"balance:{account_id}", balance)
    return balance


@app.task(base=SingletonTask)
def report(account_id):
    """While one is queued or running, an equal call sends nothing and shares its result."""
    time.sleep(1)
    return f"Account {account_id} holds {int(bank.get(f'balance:{account_id}') or 0)}"


if __name__ == "__main__":
    deposits = [deposit.delay(7, 10) for _ in range(5)]
    print("Balances:", sorted(result.get(timeout=60) for result in deposits))

    first, second = report.delay(7), report.delay(7)
    print("Deduplicated:", first.deduplicated, second.deduplicated)
    print(second.get(timeout=60))
