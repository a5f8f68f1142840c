"""What secure aggregation costs: beside plain rounds, beside Flower's SecAgg+, and in memory.

docs/performance.md has the method. This needs `unshare` and `ip`, because everything runs in a network
namespace that has only loopback.
"""

import argparse
import os
import statistics
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import flower_secure
import systems
from workload import WORKLOADS, Workload

PARTS = ("rounds", "memory", "flower", "flower-deployed")
_MODES = {"Plain": {}, "Secure": {"secureAggregation": {}}}
_MEMORY_SITES = (10, 100)
_SECAGG = {
    # These two are those of Flower's own example. A site then masks with two neighbours, not with all.
    "num_shares": 3,
    "reconstruction_threshold": 2,
    # Every site's weight is 1. Flower's reference says that a larger limit costs precision.
    "max_weight": 1.0,
    # Flower clips the weights themselves, and its default of 8 would cut off the workload's in round 3.
    "clipping_range": 16.0,
    # These two are its defaults.
    "quantization_range": 2**22,
    "modulus_range": 2**32,
}
_FLOWER_RUNS = {
    "flower": ("In one process, with no engine", flower_secure.in_one_process, 3),
    "flower-deployed": ("On its deployment engine", flower_secure.deployed, 1),
}
"""By part: the row's label, how Flower is run, and for how many rounds."""


def rounds(workload: Workload, repeats: int, source: Path) -> None:
    """Run plain and secure in turn, so that a machine whose speed drifts favours neither."""
    measures = {mode: [] for mode in _MODES}
    for _ in range(repeats):
        for mode, spec in _MODES.items():
            measures[mode].append(systems.fedkeel(workload, source=source, **spec))
    seconds = {mode: [measure.round_seconds for measure in runs] for mode, runs in measures.items()}
    rows = []
    for mode, runs in measures.items():
        ratio = statistics.median(seconds[mode]) / statistics.median(seconds["Plain"])
        error = max(measure.largest_error for measure in runs)
        rows.append([mode, workload.rounds, systems.spread(seconds[mode]), f"{ratio:.2f}", f"{error:.1e}"])
    systems.print_table(["fedkeel", "Rounds", "Round, s", "Times a plain one", "Largest error"], rows)


def memory(source: Path) -> None:
    rows = []
    for sites in _MEMORY_SITES:
        workload = Workload("10 MB", sites, rounds=2)
        # With processes of its own for each of 100 sites, the run would take about 20 GB.
        measure = systems.fedkeel(workload, "--workers=10", source=source, **_MODES["Secure"])
        sizes = [f"{mib:,.0f}" for mib in (measure.peak_mib, measure.scratch_mib)]
        rows.append([f"10 MB, {sites} sites", f"{measure.round_seconds:#.3g}", *sizes])
    systems.print_table(["Secure run", "Round, s", "Aggregator, MiB", "Its scratch files, MiB"], rows)


def flower(workload: Workload, part: str, python: Path) -> None:
    label, run, count = _FLOWER_RUNS[part]
    outcome = run(replace(workload, rounds=count), python, _SECAGG)
    print("Flower's parameters:", ", ".join(f"{name}={value}" for name, value in _SECAGG.items()), end="\n\n")
    row = [label, count, systems.spread(outcome.round_seconds, ".1f"), f"{outcome.largest_error:.1e}"]
    systems.print_table(["Flower's SecAgg+", "Rounds", "Round, s", "Largest error"], [row])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--flower-python", type=Path, default=Path("build/flower/bin/python"))
    parser.add_argument("--workload", choices=("S", "M"), default="M", help="for every part but `memory`")
    parser.add_argument("--rounds", type=int, default=5, help="in each run of the part `rounds`")
    parser.add_argument("--repeats", type=int, default=3, help="how often the part `rounds` alternates")
    parser.add_argument("--is-isolated", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds has to be at least 2, because the first round is not timed")
    flower_parts = [part for part in _FLOWER_RUNS if part in options.parts]
    if flower_parts and not options.flower_python.exists():
        parser.error(f"{options.flower_python} does not exist; give --flower-python a Python with flwr 1.42")
    if not options.is_isolated:
        os.execvp(
            "unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv, "--is-isolated"]
        )
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    workload = WORKLOADS[options.workload]
    with systems.source_of(None) as source:
        if "rounds" in options.parts:
            rounds(replace(workload, rounds=options.rounds), options.repeats, source)
        if "memory" in options.parts:
            memory(source)
    for part in flower_parts:
        flower(workload, part, options.flower_python.absolute())


if __name__ == "__main__":
    main()
