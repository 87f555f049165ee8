"""Names that nobody can guess, and jitter that no user can seed."""

import os
import random

#: For jitter. It has no state that a user could seed or a fork could copy.
dice = random.SystemRandom()


def new_name(size: int = 12) -> str:
    """Make `size` bytes, in hex, that no other attempt or message has."""
    return os.urandom(size).hex()
