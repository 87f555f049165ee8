"""Comparing the arguments that a body gets with those that its lock was taken for."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..._base.errors import ConfigurationError
from ..._lease.lease import Lease
from ..._lease.target import Target
from ..calls.parameters import SHIFTED
from ..declared import DeclaredTask

_UNCHANGEABLE = {str, int, float, bool, type(None)}


class Arguments(NamedTuple):
    """Those of one call."""

    args: Sequence[Any]
    kwargs: Mapping[str, Any]

    def are(self, other: Arguments) -> bool:
        """Say whether the two are the very same objects, in the same places."""
        sizes = len(self.args) == len(other.args) and len(self.kwargs) == len(other.kwargs)
        return sizes and self.begin(other)

    def begin(self, other: Arguments) -> bool:
        """Say whether the other only adds to these."""
        return (
            len(self.args) <= len(other.args)
            and all(map(operator.is_, self.args, other.args, strict=False))
            and all(other.kwargs.get(name, self) is value for name, value in self.kwargs.items())
        )


def uncovered(task: DeclaredTask, sent: Arguments, given: Arguments, lease: Lease) -> Target | None:
    """Return the keys of the `given` arguments that the lease for the `sent` ones lacks."""
    if sent.are(given) and set(map(type, (*sent.args, *sent.kwargs.values()))) <= _UNCHANGEABLE:
        return None
    options, added = task._options, len(given.args) - len(sent.args)
    moved = Arguments(given.args[added:], given.kwargs)
    if added > 0 and not sent.begin(given) and sent.begin(moved):
        if options.selective:  # producers have read the wrong arguments too
            raise ConfigurationError(
                f"Task {task.name} gets its arguments in other places than they were sent in, "
                f"so its key would be made from the wrong ones. {SHIFTED}"
            )
        return None
    try:
        rules = options.rules(*given)
    except ConfigurationError as error:
        if sent.begin(given):  # what was added is a session or the like, and names no resource
            return None
        raise ConfigurationError(
            f"{error}. The task's own code has changed its arguments on their way to the body, "
            "so lock_key must take them in both forms"
        ) from None
    targets = [each.target for each in (lease, *lease._outer)]
    lacking = [rule for rule in rules if not any(each.covers(rule) for each in targets)]
    return Target(lease.target.root, lacking) if lacking else None
