"""From a task's options and a call's arguments to keys."""
