"""A busy shop, and its page in a browser. Run `make demo-web`. Arguments go to `redlock web`."""

import os
import random
import subprocess
import sys
from contextlib import ExitStack, suppress
from pathlib import Path

from demo import console, interruptibly, start_workers, stop

from celery_redlock.inspect import Inspector
from celery_redlock.testing import RedisServer

#: Seconds between bursts of calls, and the backlog above which none is sent.
PAUSE, ENOUGH = 10, 60


def main():
    with ExitStack() as stack:
        console.print("Starting a broker, three lock nodes and a worker on loopback...")
        broker, *nodes = (stack.enter_context(RedisServer()) for _ in range(4))
        where = {"DEMO_BROKER": broker.url, "DEMO_NODES": ",".join(node.url for node in nodes)}
        os.environ.update(where)
        start_workers(stack, broker.folder, ["worker-1"], app="demo_shop", slots=8)

        folder = Path(__file__).parent.resolve()
        print("To try the page's commands, run this in another shell first:")
        print(f'  cd "{folder}"; export PATH="{Path(sys.executable).parent}:$PATH"')
        print("  export", *(f"{name}={value}" for name, value in where.items()), flush=True)
        command = [sys.executable, "-m", "celery", "-A", "demo_shop", "redlock", "web"]
        web = subprocess.Popen([*command, *sys.argv[1:]], cwd=folder, start_new_session=True)
        stack.callback(stop, web)
        while web.poll() is None:
            send_burst()
            with suppress(subprocess.TimeoutExpired):
                web.wait(PAUSE)
        sys.exit(web.returncode)


def send_burst():
    import demo_shop as shop  # it reads the addresses above

    inspector = Inspector(shop.app)
    if inspector.backlog() > ENOUGH:
        return
    for account in random.choices([7, 12, 31], [6, 3, 1], k=random.randint(6, 20)):
        shop.settle.delay(account)
    for feed in range(random.randint(4, 16)):
        shop.import_feed.delay(feed)
    for task in (shop.reindex, shop.export):
        if not inspector.backlog(task.lock_key):
            task.delay()


if __name__ == "__main__":
    interruptibly(main)
