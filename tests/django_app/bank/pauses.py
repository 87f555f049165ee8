"""A holder whose process is stopped for longer than its lease, while another deposits."""

import os
import signal
import sys

import psutil
import pytest
from django.conf import settings
from django.db import connections
from django.db.transaction import atomic

from celery_redlock import LockLost, Redlock

from ...support.looking import FORK
from ...support.waiting import until
from .models import Account

locks = Redlock(settings.CELERY_BROKER_URL, prefix="pauses", ttl=3, restart_guard=False)
REFUSED = 3


def fenced(lease):
    return Account.fenced(lease, pk=1)


def unfenced(lease):
    return Account.objects.get(pk=1)


def pause():
    os.kill(os.getpid(), signal.SIGSTOP)


def pause_before_writing(read):
    lease = until(lambda: locks.try_lock("account"))
    account = read(lease)
    account.balance += 100
    pause()
    account.save()


@atomic
def pause_before_committing():
    with locks.lock("account"):
        Account.objects.update(balance=100)
    pause()


@pytest.fixture
def paused(stack):
    """Start a holder. Return a function that resumes it, and says whether its write was refused."""

    def hold(function, *args):
        try:
            function(*args)
        except LockLost:
            sys.exit(REFUSED)

    def start(*given):
        connections.close_all()
        holder = FORK.Process(target=hold, args=given)
        holder.start()
        stack.callback(holder.join)
        stack.callback(holder.kill)
        until(lambda: psutil.Process(holder.pid).status() == psutil.STATUS_STOPPED)

        def resume():
            os.kill(holder.pid, signal.SIGCONT)
            holder.join(30)
            return {0: False, REFUSED: True}[holder.exitcode]

        return resume

    return start


@pytest.mark.parametrize(
    ("read", "wakes_early", "refused", "balance"),
    [
        (fenced, False, True, 1),
        (fenced, True, True, 1),
        # The controls: both deposits succeed, and one of them is gone.
        (unfenced, False, False, 100),
        (unfenced, True, False, 1),
    ],
)
def test_a_paused_holders_write_is_refused(paused, read, wakes_early, refused, balance):
    resume = paused(pause_before_writing, read)
    with locks.lock("account", wait=30) as lease:
        account = read(lease)
        if wakes_early:
            assert resume() == refused
        account.balance += 1
        account.save()
    if not wakes_early:
        assert resume() == refused
    assert Account.objects.get(pk=1).balance == balance


def test_so_is_its_commit(paused):
    resume = paused(pause_before_committing)
    with locks.lock("account", wait=30):
        assert resume()
        assert Account.objects.get(pk=1).balance == 0
