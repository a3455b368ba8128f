import argparse
import logging
import multiprocessing
import sys

from tests.simulation.world import simulate


def _try(seed):
    logging.disable(logging.ERROR)
    try:
        simulate(seed)
    except AssertionError as error:
        return str(error)
    return None


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Runs the simulation. A single seed shows its traceback.")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--seeds", type=int, default=10_000)
    options = parser.parse_args()
    if options.seeds == 1:
        print(f"Seed {options.first} passed in {simulate(options.first)} steps.")
        sys.exit()
    failures = 0
    with multiprocessing.get_context("fork").Pool() as pool:
        for failure in filter(None, pool.imap(_try, range(options.first, options.first + options.seeds), 10)):
            failures += 1
            print(failure, flush=True)
    print(f"{options.seeds - failures:,} of {options.seeds:,} seeds passed.")
    sys.exit(bool(failures))
