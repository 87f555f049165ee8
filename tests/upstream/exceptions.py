"""The tests that are not run or cannot pass, by the start of their ids, each with its reason."""

_IN = "t/integration/"

#: Never run: they need, or name, a server that is not ours.
ELSEWHERE = {
    f"{_IN}test_backend.py": "needs Azure",
    f"{_IN}test_cache_backend.py": "needs memcached",
    f"{_IN}test_inspect.py::test_Inspect::test_report_with_multiserver": "names other hosts",
    f"{_IN}test_request_backend_down.py": "dials a port that it takes to be closed",
    f"{_IN}test_worker.py::test_run_worker": "dials a host that it takes not to exist",
}

#: Run and shown, but not held against us: they cannot pass under a lock.
BY_DESIGN = {}
