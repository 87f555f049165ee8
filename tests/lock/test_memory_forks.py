import threading
import time

from celery_redlock import Redlock
from celery_redlock._node import memory

from ..support.looking import FORK, granted


def test_a_fork_in_the_middle_of_another_threads_command_does_not_hang(prefix):
    locks, began = Redlock("memory://", prefix=prefix), threading.Event()
    assert granted(locks)

    def slow_command():
        with memory._mutex:
            began.set()
            time.sleep(0.3)

    threading.Thread(target=slow_command).start()
    began.wait()
    child = FORK.Process(target=lambda: locks.try_lock("k").release())
    child.start()
    child.join(10)
    child.kill()
    assert child.exitcode == 0
