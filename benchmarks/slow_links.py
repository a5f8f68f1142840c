"""External sites on slow links (N) and on a link that keeps breaking (C). No codec can shrink the models."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, replace
from pathlib import Path

import noise
import outside
import systems
from links import CUTS, Shape, steady_round
from workload import MODELS, Workload

N = Workload("24 MB", sites=16, rounds=3)
C = Workload("80 MB", sites=1, rounds=1)
SLOW = Shape(bytes_per_second=2e6)
CUT_AFTER_MODELS = 30 / 80
GIVE_UP_AFTER_MODELS = 2000 / 80


@contextmanager
def checked_run(workload: Workload, source: Path, shape: Shape) -> Iterator[outside.Outcome]:
    with systems.new_folder() as folder:
        outcome = outside.run(
            folder,
            source=source,
            entrypoint="noise:Noise",
            config=asdict(workload),
            sites=workload.sites,
            rounds=workload.rounds,
            shape=shape,
            max_bytes=GIVE_UP_AFTER_MODELS * workload.nbytes * workload.sites * workload.rounds,
        )
        for file in outcome.last_models:
            noise.check(workload, file)
        yield outcome


def slow(workload: Workload, source: Path) -> None:
    with checked_run(workload, source, SLOW) as outcome:
        cost = steady_round(outcome.meters)
    # A site cannot upload before it has downloaded, so the two times add up.
    floor_seconds = 2 * workload.nbytes / SLOW.bytes_per_second
    header = [
        "",
        "Sites",
        "Model, MB",
        "Up, MB a site",
        "Down, MB a site",
        "Round, s",
        "Links allow, s",
        "Ratio",
    ]
    megabytes = [f"{count / 1e6:.2f}" for count in (workload.nbytes, cost.bytes_up, cost.bytes_down)]
    times = [f"{cost.seconds:.1f}", f"{floor_seconds:.1f}", f"{cost.seconds / floor_seconds:.2f}"]
    systems.print_table(header, [["N", workload.sites, *megabytes, *times]])


def cut(workload: Workload, source: Path) -> None:
    shape = Shape(cut_after_bytes=CUT_AFTER_MODELS * workload.nbytes)
    with checked_run(workload, source, Shape()) as outcome:
        uncut_bytes = outside.total_bytes(outcome.meters)
    try:
        with checked_run(workload, source, shape) as outcome:
            cut_bytes = outside.total_bytes(outcome.meters)
            cells = [
                f"{cut_bytes / 1e6:.1f}",
                outcome.meters[0].counts[CUTS],
                f"{cut_bytes / uncut_bytes:.2f}",
            ]
    except outside.TooMuchTraffic:
        cells = [f"Not done after {GIVE_UP_AFTER_MODELS * workload.nbytes / 1e6:,.0f}", "", ""]
    header = ["", "Model, MB", "Cut after, MB", "Uncut run, MB", "Cut run, MB", "Cuts", "Ratio"]
    megabytes = [f"{count / 1e6:.1f}" for count in (workload.nbytes, shape.cut_after_bytes, uncut_bytes)]
    systems.print_table(header, [["C", *megabytes, *cells]])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", help="default: this checkout")
    parser.add_argument("--workloads", nargs="+", choices=["N", "C"], default=["N", "C"])
    parser.add_argument("--model", choices=MODELS, help="default: 24 MB for N, and 80 MB for C")
    parser.add_argument("--sites", type=int, default=N.sites, help="for N")
    options = parser.parse_args()
    with systems.source_of(options.commit) as source:
        if "N" in options.workloads:
            slow(replace(N, model=options.model or N.model, sites=options.sites), source)
        if "C" in options.workloads:
            cut(replace(C, model=options.model or C.model), source)


if __name__ == "__main__":
    main()
