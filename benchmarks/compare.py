"""Runs each workload on fedkeel, tuned Flower and plain TCP in turn. docs/performance.md has the method."""

import argparse
import statistics
from functools import partial
from pathlib import Path

import systems
from workload import WORKLOADS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--flower-python", type=Path, required=True, help="a Python with flwr")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    runs = (systems.fedkeel, partial(systems.flower, python=options.flower_python), systems.tcp)
    print(
        "| | fedkeel, s | Flower, s | TCP, s | Flower's time / fedkeel's | fedkeel's time / TCP's "
        "| fedkeel, MiB | Flower, MiB | Flower's memory / fedkeel's | fedkeel's scratch, MiB |\n"
        + "|---" * 10
        + "|"
    )
    for name in options.workloads:
        repeats = [[run(WORKLOADS[name]) for run in runs] for _ in range(options.repeats)]
        seconds = [[m.round_seconds for m in measures] for measures in zip(*repeats, strict=True)]
        memory = [[m.peak_mib for m in measures] for measures in zip(*repeats, strict=True)][:2]
        ours, flower, floor = map(statistics.median, seconds)
        cells = [name, *map(systems.spread, seconds), f"{flower / ours:.1f}", f"{ours / floor:.1f}"]
        cells += [systems.spread(peaks, ",.0f") for peaks in memory]
        cells.append(f"{statistics.median(memory[1]) / statistics.median(memory[0]):.1f}")
        cells.append(f"{max(measures[0].scratch_mib for measures in repeats):,.0f}")
        print(f"| {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
