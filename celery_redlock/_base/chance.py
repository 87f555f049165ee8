"""Random numbers that no user can seed."""

import os
import random

# Not the module's generator: users seed that one, and two seeded processes would share names.
dice = random.Random()  # noqa: S311  # names must be unique, not secret
os.register_at_fork(after_in_child=dice.seed)


def new_name() -> str:
    """Make 24 hex digits that no other attempt or message has."""
    return dice.getrandbits(96).to_bytes(12, "big").hex()
