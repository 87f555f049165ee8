"""Random numbers that no user can seed."""

import random
import time
from functools import partial

from . import forks

# Not the module's generator: users seed that one, and two seeded processes would share names.
# Nor `os.urandom`, which lets go of the GIL.
dice = random.Random()  # noqa: S311  # names must be unique, not secret
forks.on_fork(dice.seed)
_nanoseconds = partial(time.clock_gettime_ns, time.CLOCK_REALTIME)


def new_name(size: int = 12) -> str:
    """Make `size` bytes, in hex, that no other attempt or message has."""
    # Machines that are restored from one snapshot have the same dice, but not the same time.
    return (dice.getrandbits(size * 8) ^ _nanoseconds()).to_bytes(size, "big").hex()
