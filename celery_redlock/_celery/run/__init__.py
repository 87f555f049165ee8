"""The process that runs a task: deciding whether it may, and holding its lock meanwhile."""
