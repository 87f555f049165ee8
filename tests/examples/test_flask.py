import sys

from celery_redlock.testing.servers import reserved_port

from ..support.waiting import until
from .programs import Program, ask, worker


def test_no_seat_is_sold_twice_under_flasks_recipe(example, redis, stack):
    folder, port = example("flask_shop"), stack.enter_context(reserved_port())
    stack.enter_context(worker(folder, "shop.celery", REDIS_URL=redis.url))
    serve = [sys.executable, "-m", "flask", "-A", "shop", "run", "-h", "127.0.0.1", "-p", str(port)]
    stack.enter_context(Program(folder, *serve, REDIS_URL=redis.url)).says("Running on")

    ids = [ask(port, "/shows/hamlet/bookings", b"")["id"] for _ in range(5)]
    outcomes = [until(lambda id_=id_: ask(port, f"/bookings/{id_}")["outcome"], 60) for id_ in ids]

    assert sorted(outcomes) == ["seat 1", "seat 2", "seat 3", "sold out", "sold out"]
