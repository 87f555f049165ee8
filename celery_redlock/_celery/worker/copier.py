"""Copying workflows to the nodes that lack them."""

from collections.abc import Iterable
from functools import partial

from ..context import Context
from ..run import workflow_keys
from .background import Background


class Copier:
    """Has a thread of its own: a large workflow takes seconds, and none of it needs the broker."""

    def __init__(self, context: Context) -> None:
        self._context = context
        self._background: Background | None = None
        self._pending: set[str] = set()

    def add(self, keys: Iterable[str]) -> None:
        """Have the workflows among these sequences compared, and copied if they differ."""
        for key in keys if self._context.locker.quorum.size > 1 else ():
            if key.startswith("workflow:") and key not in self._pending:
                if self._background is None:
                    self._background = Background(self._context, "copier")
                    self._background.start()
                self._pending.add(key)
                self._background.submit(partial(self._copy, key))

    def _copy(self, key: str) -> None:
        try:
            workflow_keys.copy(self._context, key)
        finally:
            self._pending.remove(key)
