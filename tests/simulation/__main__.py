import argparse
import logging
import multiprocessing
import sys
from functools import partial

from tests.simulation.config import FEATURES
from tests.simulation.runs import Failure, simulate


def _options():
    parser = argparse.ArgumentParser(
        description="Runs the simulation. With a single seed it tells what was published and what the target took.",
        epilog="features:\n" + "\n".join(f"  {name:16}{each.meaning}" for name, each in FEATURES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, default=10_000, help="how many")
    parser.add_argument("--jobs", type=int, help="processes; by default one for each core")
    features = {"nargs": "+", "default": [], "choices": FEATURES, "metavar": "FEATURE"}
    parser.add_argument("--with", dest="wanted", help="features that every run has", **features)
    parser.add_argument("--without", dest="unwanted", help="features that no run has", **features)
    return parser.parse_args()


def _replay(options):
    try:
        world = simulate(options.first, options.wanted, options.unwanted)
    except Failure as failure:
        print(failure.story, flush=True)
        raise
    print(f"{world.story()}\nSeed {options.first} passed in {world.cluster.steps} steps.\n{world.config}")


def _try(options, seed):
    try:
        simulate(seed, options.wanted, options.unwanted)
    except Failure as failure:
        return str(failure)
    return None


def _search(options):
    failures, seeds = 0, range(options.first, options.first + options.seeds)
    with multiprocessing.get_context("fork").Pool(options.jobs) as pool:
        for failure in filter(None, pool.imap(partial(_try, options), seeds, 10)):
            failures += 1
            print(failure, flush=True)
    print(f"{options.seeds - failures:,} of {options.seeds:,} seeds passed.")
    return failures


if __name__ == "__main__":
    logging.disable(logging.ERROR)
    given = _options()
    sys.exit(bool(_replay(given) if given.seeds == 1 else _search(given)))
