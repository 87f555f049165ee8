import sys

from .programs import run, worker


def test_deposits_take_turns_and_equal_reports_share_a_run(example, redis):
    folder = example("plain_celery")
    with worker(folder, "tasks", REDIS_URL=redis.url):
        printed = run(folder, sys.executable, "tasks.py", REDIS_URL=redis.url)

    assert printed.splitlines() == [
        "Balances: [10, 20, 30, 40, 50]",
        "Deduplicated: False True",
        "Account 7 holds 50",
    ]
