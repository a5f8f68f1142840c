"""Runs each workload on this checkout and on an earlier commit in turn, and compares their times."""

import argparse
import statistics
from pathlib import Path

import systems
from workload import WORKLOADS

REPEATS = {"S": 12, "W": 4, "M": 2, "L": 2}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", default="87c079d", help="default: the first release")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, help="default: more for the workloads that are short")
    options = parser.parse_args()
    with systems.source_of(None) as this, systems.source_of(options.commit) as earlier:
        sources = {"this": this, "earlier": earlier}
        print(f"| | This checkout, s | {options.commit}, s | Ratio of the medians |\n|---|---|---|---|")
        for name in options.workloads:
            seconds = _alternate(name, sources, options.repeats or REPEATS[name])
            ratio = statistics.median(seconds["this"]) / statistics.median(seconds["earlier"])
            cells = [
                name,
                systems.spread(seconds["this"]),
                systems.spread(seconds["earlier"]),
                f"{ratio:.2f}",
            ]
            print(f"| {' | '.join(cells)} |", flush=True)


def _alternate(workload: str, sources: dict[str, Path], repeats: int) -> dict[str, list[float]]:
    """The two take turns at going first, so that a machine that drifts favours neither."""
    seconds: dict[str, list[float]] = {name: [] for name in sources}
    for repeat in range(repeats):
        for name in sorted(sources, reverse=repeat % 2 == 1):
            seconds[name].append(systems.fedkeel(WORKLOADS[workload], source=sources[name]).round_seconds)
    return seconds


if __name__ == "__main__":
    main()
