"""Adding the app's own task class to a locked task, where `base=` would have replaced it."""

import inspect
from typing import Any

from .._base.errors import ConfigurationError
from .calls.options import NAMES
from .internals import is_decorated


def adopt(task_class: Any, locked: type) -> None:
    """Put the class that a plain task would have between the user's base and `locked`.

    So the base's overrides come first, and the lock sees a call as the app's class sends it.
    """
    if not is_decorated(task_class) or issubclass(
        task_class, app_class := vars(task_class)["app"].Task
    ):
        return
    # The app's class may be a locked one too. Its options are not those that this task asked for.
    options = {name: inspect.getattr_static(task_class, name) for name in (*NAMES, "_singleton")}
    bases = [base for base in task_class.__bases__ if not issubclass(app_class, base)]
    try:
        task_class.__bases__ = (*(base for base in bases if base is not locked), app_class, locked)
    except TypeError as error:
        raise ConfigurationError(
            f"Task {task_class.name}: its base cannot be combined with the app's task class, "
            f"so derive the one from the other. {error}"
        ) from None
    for name, value in options.items():
        if inspect.getattr_static(task_class, name) is not value:
            setattr(task_class, name, value)
