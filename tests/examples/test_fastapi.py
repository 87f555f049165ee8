import sys
from concurrent.futures import ThreadPoolExecutor

from celery_redlock.testing.servers import reserved_port

from ..support.waiting import until
from .programs import Program, ask, worker


def test_requests_and_tasks_lose_no_update_of_each_others(example, redis, stack):
    folder, port = example("fastapi_shop"), stack.enter_context(reserved_port())
    tasks = stack.enter_context(worker(folder, "shop.celery", REDIS_URL=redis.url))
    serve = [sys.executable, "-m", "uvicorn", "shop:api", "--port", str(port)]
    stack.enter_context(Program(folder, *serve, REDIS_URL=redis.url)).says("running on")
    tasks.says(" ready.")

    paths = ["/accounts/7/deposits?amount=100", "/accounts/7/interest"] * 10
    with ThreadPoolExecutor(10) as pool:
        list(pool.map(lambda path: ask(port, path, b""), paths))
    until(lambda: tasks.logs().count("succeeded") == 10)

    assert int(redis.client.get("balance:7")) == 1010
