"""Names that nobody can guess, and jitter that no user can seed."""

import random
import secrets

from . import forks

#: For jitter only. Not the module's generator: users seed that one, and would pause in step.
dice = random.Random()  # noqa: S311
forks.on_fork(dice.seed)


def new_name(size: int = 12) -> str:
    """Make `size` bytes, in hex, that no other attempt or message has."""
    return secrets.token_hex(size)
