"""Run many histories: `python -m tests.simulation`. Exits with 1 on any finding."""

import argparse
import sys
import time
from collections import Counter

from .checks import beyond_the_floor, findings
from .history import History

_MOST_SHOWN = 10


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m tests.simulation", description=__doc__)
    parser.add_argument("--histories", type=int, default=100_000)
    parser.add_argument("--seed", type=int, default=0, help="of the first history; then +1 each")
    parser.add_argument("--trace", action="store_true", help="print every message and fault")
    options = parser.parse_args(arguments)
    totals, began = Counter(), time.process_time()
    for seed in range(options.seed, options.seed + options.histories):
        try:
            history = History(seed, trace=print if options.trace else None)
        except Exception:
            print(f"seed {seed} raised:")
            raise
        for finding in findings(history):
            totals["findings"] += 1
            if totals["findings"] <= _MOST_SHOWN:
                print(f"seed {seed}: {finding.kind}: {finding.text}", flush=True)
        totals["leases"] += len(history.holdings)
        totals["renewals"] += sum(holding.renewals for holding in history.holdings)
        totals["tokens"] += sum(holding.token is not None for holding in history.holdings)
        totals["starts"] += len(history.starts)
        totals["restarts"] += sum(len(server.crashes) for server in history.servers)
        totals["skewed"] += bool(beyond_the_floor(history))
    print(
        f"{options.histories:,} histories from seed {options.seed}, "
        f"in {time.process_time() - began:.0f} s of CPU: {totals['leases']:,} leases, "
        f"{totals['renewals']:,} renewals, {totals['tokens']:,} tokens, "
        f"{totals['starts']:,} starts under a rate, {totals['restarts']:,} node restarts\n"
        f"In {totals['skewed']:,} a token fell after a restart, with the nodes' clocks further "
        "apart than the two holders. Tokens do not cover that.\n"
        f"Findings: {totals['findings']:,}"
    )
    if totals["findings"]:
        print("To see one: python -m tests.simulation --histories 1 --trace --seed SEED")
    return int(totals["findings"] > 0)


if __name__ == "__main__":
    sys.exit(main())
