"""The producer: publishing a call, or collapsing it into an equal one."""
