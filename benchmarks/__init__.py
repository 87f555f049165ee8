"""Benchmarks against the peers and the targets. Run `python -m benchmarks --help`."""
