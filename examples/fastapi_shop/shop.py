"""Start `celery -A shop.celery worker` and `uvicorn shop:api` in this folder."""

import asyncio
import os
import time
from contextlib import asynccontextmanager

import redis
from celery import Celery
from fastapi import FastAPI, HTTPException

from celery_redlock import LockedTask, LockTimeout, Redlock

REDIS_URL = os.environ.get("REDIS_URL", "redis://localhost:6379/0")

celery = Celery("shop", broker=REDIS_URL)
locks = Redlock.for_app(celery)
store, async_store = redis.from_url(REDIS_URL), redis.asyncio.from_url(REDIS_URL)


@celery.task(base=LockedTask, lock_key="account:{account}")
def pay_interest(account):
    balance = int(store.get(f"balance:{account}") or 0)
    time.sleep(0.05)  # ask the bank for today's rate
    store.set(f"balance:{account}", balance + 1)


@asynccontextmanager
async def lifespan(_):
    yield
    await asyncio.to_thread(locks.close)


api = FastAPI(lifespan=lifespan)


@api.post("/accounts/{account}/deposits")
async def deposit(account: str, amount: int):
    """Takes turns with other requests and with the task, while the loop serves others."""
    try:
        async with locks.lock(f"account:{account}", wait=30):
            balance = int(await async_store.get(f"balance:{account}") or 0) + amount
            await asyncio.sleep(0.05)  # take the payment
            await async_store.set(f"balance:{account}", balance)
    except LockTimeout:
        raise HTTPException(409, "The account is busy") from None
    return {"balance": balance}


@api.post("/accounts/{account}/interest", status_code=202)
def start_interest(account: str):
    return {"id": pay_interest.delay(account).id}
