"""Building a lock key from a call's arguments."""

import json
from functools import partial

from .app import ONCE, SINGLETON, build, key_of
from .harness import OURS, SAME, Row, alternate, at_most, check, faster, now, repeat, size

_UNUSED = "redis://127.0.0.1:1"  # building a key connects to nothing
_SIZES = {"1 KB": 10**3, "100 KB": 10**5, "1 MB": 10**6}
_SHAPES = {
    "text": lambda n: " ".join(f"word{i % 977}" for i in range(n)),
    "numbers": lambda n: [i * 7919 % 10**6 / 8 if i % 2 else i * 7919 % 10**6 for i in range(n)],
    "records": lambda n: [
        {"sku": f"item-{i:06}", "price": i % 800 / 8, "tags": ["new", "é"], "box": {"fits": True}}
        for i in range(n)
    ],
    "counts by id": lambda n: {str(10**6 + i * 7919 % 10**6): i % 100 for i in range(n)},
}


def run():
    """Keys from large arguments.

    Only the building of the key is timed, with each library's default of all arguments. Each size
    goes through 1 MB of separate copies, so that none is timed on data left in the cache.
    celery-once does not hash: its key is as long as the arguments, and sending that to Redis is
    counted only under "Unique calls".
    """
    jobs = {kind: build(kind, _UNUSED).tasks["job"] for kind in (OURS, ONCE, SINGLETON)}
    builders = {
        OURS: partial(key_of, jobs[OURS]),
        ONCE: lambda value: jobs[ONCE].get_key((value,), {}),
        SINGLETON: lambda value: jobs[SINGLETON].generate_lock("job", (value,), {}),
    }
    for shape, make in _SHAPES.items():
        per_item, per_kb = len(json.dumps(make(1000))) / 1000, {}
        for label, length in _SIZES.items():
            items = round(length / per_item)
            value = make(items)
            for name, key in builders.items():
                check(key(value) == key(make(items)) != key(make(items + 1)), f"{name}: wrong key")
            copies = list(map(json.loads, [json.dumps(value)] * (_SIZES["1 MB"] // length)))
            samples = alternate(
                {name: partial(_time, key, copies) for name, key in builders.items()}
            )
            yield Row(f"Key from {label} of {shape}", "µs", samples, faster(1))
            per_kb[label] = [each * 1000 / len(json.dumps(value)) for each in samples[OURS]]
        growth = dict(reversed(per_kb.items()))
        yield Row(f"Key from {shape}: growth", "µs a KB", growth, at_most(SAME, "100 KB"))


def _time(key, copies):
    start = now()
    passes = repeat(lambda _: [key(value) and None for value in copies], size(0.1, 0.01))
    return (now() - start) / passes / len(copies) * 1e6
