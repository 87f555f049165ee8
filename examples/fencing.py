"""A holder is paused for longer than its lease. SQLite refuses its stale write by its token.

Run `python examples/fencing.py`. With `--unfenced` the stale write lands and a deposit is lost.
In a task the token is `current_lease().token`.
"""

import logging
import multiprocessing
import os
import signal
import sqlite3
import sys
from contextlib import closing

from celery_redlock import LockLost, Redlock
from celery_redlock.testing import RedisServer

FENCED = "--unfenced" not in sys.argv
logging.getLogger("celery_redlock").setLevel(logging.ERROR)  # a fresh node abstains, and says so


def deposit(name, node, database, amount, *, pause=False):
    locks = Redlock(node, ttl=3)
    try:
        with locks.lock("account", wait=60) as lease, closing(connect(database)) as db:
            token = lease.token if FENCED else 0
            # Stamp the token before reading, or an earlier holder could write after our read.
            db.execute("UPDATE account SET fence = max(fence, ?)", [token])
            (balance,) = db.execute("SELECT balance FROM account").fetchone()
            print(f"{name} reads {balance} with token {token}", flush=True)

            lease.check()  # no check can help: a pause may begin just after it
            if pause:
                print(f"{name} is paused, and its lease runs out", flush=True)
                os.kill(os.getpid(), signal.SIGSTOP)

            balance += amount
            write = db.execute("UPDATE account SET balance = ? WHERE fence = ?", [balance, token])
            print(f"{name} writes {balance}: {'accepted' if write.rowcount else 'refused'}")
    except LockLost as error:
        print(f"{name} learns: {error}")


def connect(database):
    return sqlite3.connect(database, isolation_level=None)


def main():
    with RedisServer() as node, closing(connect(database := node.folder / "bank.db")) as db:
        db.execute("CREATE TABLE account AS SELECT 100 AS balance, 0 AS fence")
        first = multiprocessing.get_context("spawn").Process(
            target=deposit, args=["A", node.url, database, 1], kwargs={"pause": True}
        )
        first.start()
        os.waitpid(first.pid, os.WUNTRACED)
        try:
            deposit("B", node.url, database, 20)
        finally:
            sys.stdout.flush()
            os.kill(first.pid, signal.SIGCONT)
            first.join()
        print("The balance is", *db.execute("SELECT balance FROM account").fetchone())


if __name__ == "__main__":
    main()
