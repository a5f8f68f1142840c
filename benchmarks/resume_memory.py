"""Measures the memory that resuming takes, after few rounds and after many.

A real run of two rounds gives a commit record. Copies of that record stand in for the rounds in between, and
`fedkeel run` then resumes the store and trains one more round with all sites.
"""

import argparse
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, replace
from pathlib import Path

import systems
from fedkeel.storage.history import record_name
from fedkeel.storage.records import read_commit, seal
from workload import Workload


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=100)
    parser.add_argument("--rounds", type=int, nargs="+", default=[100, 10_000])
    options = parser.parse_args()
    print("| Rounds stored | Records, MiB | Aggregator, MiB | Launcher, MiB | Seconds |\n" + "|---" * 5 + "|")
    for rounds in options.rounds:
        with systems.new_folder() as folder:
            _run(folder, options.sites, rounds=2)
            stored_mib = _lengthen(folder / "store", rounds) / 2**20
            started_at = time.monotonic()
            aggregator_mib, launcher_mib = _run(folder, options.sites, rounds + 1)
            seconds = time.monotonic() - started_at
            with (folder / "history.jsonl").open() as history:
                if sum(1 for _ in history) != rounds + 2:
                    raise AssertionError("the history lacks rounds")
        print(
            f"| {rounds:,} | {stored_mib:,.0f} | {aggregator_mib:.0f} | {launcher_mib:.0f} | {seconds:.0f} |",
            flush=True,
        )


def _run(folder: Path, sites: int, rounds: int) -> tuple[float, float]:
    """Return the peak memory of the aggregator and of the launcher."""
    workload = Workload("1 MB", sites, rounds)
    learner = {"entrypoint": "fedkeel_side:Scoring", "config": asdict(replace(workload, rounds=0))}
    command = [
        sys.executable,
        "-m",
        "fedkeel",
        "run",
        systems.write_manifest(folder, workload, learner=learner),
    ]
    with ExitStack() as stack:
        log = folder / "launcher.log"
        launcher = systems.start(
            stack, [*command, "--output", folder, "--workers=1"], systems.LEARNER_PATH, log
        )
        aggregator = systems.wait_for(
            launcher,
            lambda: next((child for child in launcher.children() if "aggregator" in child.cmdline()), None),
        )
        with ThreadPoolExecutor(1) as thread:
            of_launcher = thread.submit(systems.peaks_until_exit, launcher)
            aggregator_mib, _ = systems.peaks_until_exit(aggregator)
            systems.require_success(launcher, log)
            return aggregator_mib, of_launcher.result()[0]


def _lengthen(store: Path, rounds: int) -> int:
    """Replace the run's closing commit with copies of that of round 2, up to `rounds`. Return their bytes."""
    _, record = read_commit((store / record_name(2)).read_bytes())
    progress = record.progress
    nbytes = 0
    for round in range(3, rounds + 1):
        line = progress.line.model_copy(update={"round": round})
        previous = progress.previous.model_copy(update={"round": round - 1})
        model = record.artefacts["model"].model_copy(update={"round": round})
        changes = {
            "progress": replace(progress, line=line, previous=previous),
            "artefacts": record.artefacts | {"model": model},
        }
        nbytes += (store / record_name(round)).write_bytes(seal(record.model_copy(update=changes)))
    return nbytes


if __name__ == "__main__":
    main()
