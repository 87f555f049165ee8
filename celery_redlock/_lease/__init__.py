"""Leases, the watchdog that keeps them, and the line of those who wait for one."""
