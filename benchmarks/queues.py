"""Other task queues that order or limit by key. `python -m benchmarks.queues` is a worker."""

import asyncio
import sys
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from pathlib import Path
from typing import Annotated

from .app import RATE, RECORD
from .harness import now, python
from .workers import Journals

PROCRASTINATE, DOCKET = "procrastinate", "pydocket"


@cache
def _journal():
    return Path(sys.argv[3], "job").open("ab", buffering=0)


async def job(key: int, number: int):
    _journal().write(RECORD.pack(key << 32 | number, now(), now()))


def _procrastinate(url):
    import procrastinate

    app = procrastinate.App(connector=procrastinate.PsycopgConnector(conninfo=url))
    return app, app.task(name="job")(job)


def _docket(url):
    from docket import ConcurrencyLimit, Docket, RateLimit

    async def exclusive(key: Annotated[int, ConcurrencyLimit(1)], number: int):
        await job(key, number)

    async def metered(key: Annotated[int, RateLimit(RATE, per=timedelta(seconds=1))], number: int):
        await job(key, number)

    docket = Docket(url=url)
    docket.register(exclusive)
    docket.register(metered)
    return docket


async def _work(kind, url):
    if kind == PROCRASTINATE:
        app, _ = _procrastinate(url)
        async with app.open_async():
            await app.schema_manager.apply_schema_async()
            Path(sys.argv[3], "ready").touch()
            await app.run_worker_async(concurrency=4, fetch_job_polling_interval=0.05)
    else:
        from docket import Worker

        often = timedelta(milliseconds=10)
        tuned = {"minimum_check_interval": often, "scheduling_resolution": often}
        async with _docket(url) as docket, Worker(docket, concurrency=4, **tuned) as worker:
            Path(sys.argv[3], "ready").touch()
            await worker.run_forever()


class Peer(Journals):
    """A worker with four slots, tuned to look for work often."""

    def __init__(self, kind, url, folder, popen):
        super().__init__(folder, popen)
        self._kind, self._url = kind, url

    def send(self, calls, task="exclusive"):
        asyncio.run(self._send(calls, task))

    async def _send(self, calls, task):
        if self._kind == PROCRASTINATE:
            app, deferrer = _procrastinate(self._url)
            async with app.open_async():
                for key, number in calls:
                    await deferrer.configure(lock=str(key)).defer_async(key=key, number=number)
        else:
            async with _docket(self._url) as docket:
                for key, number in calls:
                    await docket.add(task)(key, number)


@contextmanager
def peer(kind, url, folder):
    with (
        (folder / "log").open("wb") as log,
        python("-m", __name__, kind, url, str(folder), stdout=log, stderr=log) as popen,
    ):
        started = Peer(kind, url, folder, popen)
        started.until((folder / "ready").exists, "a worker to start")
        yield started


if __name__ == "__main__":
    asyncio.run(_work(*sys.argv[1:3]))
