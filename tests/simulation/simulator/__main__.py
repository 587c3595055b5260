"""python -m tests.simulation.simulator [--seeds N] [--first SEED] [--plant BUG] [--flex]"""

import argparse
import logging
import os
import sys
import traceback
from collections import Counter
from contextlib import nullcontext
from functools import partial
from multiprocessing import get_context

from tests.simulation.simulator.chaos import simulate
from tests.simulation.simulator.planted import PLANTED


def _try(seed, plant, verbose, always_flex):
    logging.disable(logging.NOTSET if verbose else logging.CRITICAL)
    with PLANTED[plant]() if plant else nullcontext():
        try:
            return simulate(seed, always_flex)
        except Exception as error:
            return f"seed {seed}: {traceback.format_exc() if verbose else repr(error)}"


def main():
    parser = argparse.ArgumentParser(description="Run Baton's logic under seeded faults. One seed alone shows its log.")
    parser.add_argument("--seeds", type=int, default=1000, help="how many")
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--plant", choices=PLANTED, help="a bug to plant, which the run should then catch")
    parser.add_argument("--flex", action="store_true", help="every seed has flex workers, not two in five")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    options = parser.parse_args()
    run = partial(_try, plant=options.plant, verbose=options.seeds == 1, always_flex=options.flex)
    happened, violations = Counter(), 0
    # Processes are replaced now and then. The collector cannot free a finished cluster, because its cycles pass
    # through NumPy's object arrays.
    with get_context("fork").Pool(options.jobs, maxtasksperchild=20) as pool:
        for result in pool.imap(run, range(options.first, options.first + options.seeds), chunksize=10):
            if isinstance(result, str):
                violations += 1
                print(result, flush=True)
            else:
                happened += result
    print(", ".join(f"{name} {count}" for name, count in sorted(happened.items())))
    print(f"{options.seeds} seeds, {violations} with a violation")
    return 1 if violations else 0


if __name__ == "__main__":
    sys.exit(main())
