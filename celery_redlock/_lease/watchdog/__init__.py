"""Keeping leases alive: in a worker from a process of its own, and elsewhere from a thread."""
