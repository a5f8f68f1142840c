"""Runs many schedules, or shows one."""

import argparse
import re
import sys
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.simulation.faults import Faults
from tests.simulation.schedules import SECURE_SETTINGS, SETTINGS, simulate


def attempt(settings, seed):
    faults = Faults(seed)
    try:
        simulate(faults, seed, settings)
        problem = None
    except Exception as error:
        problem = repr(error)
    places = {found[1] for line in faults.trace if (found := re.search("crash: aggregator, (.*)", line))}
    return problem, faults.struck, places


def main():
    parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
    parser.add_argument("--schedules", type=int, default=10_000)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--replay", type=int, metavar="SEED", help="run only this one, and print its trace")
    parser.add_argument("--secure", action="store_true", help="take only runs with secure aggregation")
    options = parser.parse_args()
    settings = SECURE_SETTINGS if options.secure else SETTINGS
    if options.replay is not None:
        faults = Faults(options.replay)
        try:
            return simulate(faults, options.replay, settings)
        finally:
            print("\n".join(faults.trace))
    seeds, started_at = range(options.first, options.first + options.schedules), time.monotonic()
    struck, places, failed = Counter(), set(), 0
    with ProcessPoolExecutor() as pool:
        for seed, (problem, counts, crashes) in zip(
            seeds, pool.map(partial(attempt, settings), seeds, chunksize=10), strict=True
        ):
            struck.update(counts)
            places |= crashes
            if problem:
                failed += 1
                print(f"--replay {seed}: {problem}", flush=True)
    print("The aggregator crashed", *sorted(places), sep="\n  ")
    print("Faults:", ", ".join(f"{count:,} {kind}" for kind, count in struck.most_common()))
    print(f"{failed} of {len(seeds):,} schedules failed, in {time.monotonic() - started_at:.0f} s")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
