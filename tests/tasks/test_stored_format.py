"""Format version 1, byte for byte. Old and new workers must go on understanding each other."""

import json
import re

import pytest

from celery_redlock import DuplicateTask

from ..support.waiting import until

USUAL = {"redlock_prefix": "p", "task_default_queue": "celery"}
OWNER = '0123456789abcdef01234567 ["old-host", 7, "job", "old-id"]'
HEADER = '{"v": 1, "task_id": "old-id", "nonce": "abc", "member": false, "added_later": 1}'


def test_what_version_1_wrote_is_respected(site):
    options = {"lock_key": "k", "lock_conflict": "drop"}
    unique = {"lock_unique": "until_done", "lock_unique_key": "{key}"}
    site.declare(USUAL, job=options, unique=unique, late={"acks_late": True})
    worker, client = site.start(), site.redis.client
    client.hset("p:{v1}:state", "p:{v1}:lock:k", f"h 9999999999999 1 0 1 {OWNER}\n")
    client.set("p:{v1}:claim:unique 7", "q 0 abc old-id")
    client.set("p:{v1}:done:old-id:0:abc", "1 ")

    with pytest.raises(DuplicateTask, match=r"job\[old-id\] on old-host"):
        site.job.delay().get(30)
    assert site.unique.delay(7).id == "old-id"
    site.app.send_task("late", task_id="old-id", headers={"redlock": HEADER})
    worker.assert_log_exists("has run already")


def test_what_is_written_is_version_1(site):
    options = {"lock_unique": "until_done", "lock_unique_key": "{key}"}
    site.declare(USUAL, job=options)
    client = site.redis.client
    with site.locks.lock("k"):
        owner = client.get("p:{v1}:lock:k").decode()
        kind, deadline, since, rest = client.hget("p:{v1}:state", "p:{v1}:lock:k").split(b" ", 3)
    assert (kind, int(deadline) - int(since), rest.decode()) == (b"h", 30_000, f"0 1 {owner}\n")
    assert json.loads(owner[25:])[2:] == [None, None]

    call = site.job.delay(7)
    message = json.loads(client.lindex(site.app.conf.task_default_queue, 0))
    header = json.loads(message["headers"]["redlock"])
    nonce = header.pop("nonce")
    assert header.pop("stamp") > 0
    assert header == {"v": 1, "task_id": call.id, "member": False, "call": "job 7"}
    claim = rf"q 0\d{{13}} {nonce} {call.id}"
    until(lambda: re.fullmatch(claim, client.get("p:{v1}:claim:job 7").decode()))
