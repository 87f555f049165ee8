"""Which deliveries came by a broker connection that has ended, and so will come again.

The worker's main process writes the highest such serial into a mapped file. So its pool learns of
it even for a message that it has already been given.
"""

import functools
import mmap
from pathlib import Path

from .._lease.watchdog import supervisor


def expose_up_to(serial: int) -> None:
    """Note that the connection of all deliveries so far has ended."""
    if supervisor.folder:
        highest(supervisor.folder)[0] = serial


def is_exposed(serial: int) -> bool:
    """Say whether that delivery's connection has ended, or may have."""
    try:
        return supervisor.folder is None or serial <= highest(supervisor.folder)[0]
    except OSError:  # a spawned child has come after someone removed the folder
        return True


@functools.cache
def highest(folder: Path) -> memoryview:
    """Map the serial. A forked child inherits the map."""
    with (folder / "exposed").open("a+b") as file:
        file.truncate(8)
        return memoryview(mmap.mmap(file.fileno(), 8)).cast("Q")
