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
from typing import NamedTuple

import psutil

import systems
from fedkeel.storage.history import record_name
from fedkeel.storage.records import read_commit, seal
from workload import Workload


class Measurement(NamedTuple):
    """The peak resident sizes of one `fedkeel run`, and how long it took."""

    resuming_mib: float
    """The aggregator's peak until it listens. By then it has read the store and rewritten the history."""
    whole_run_mib: float
    """The aggregator's peak until it exits. It varies with the timing of the sites' transfers."""
    launcher_mib: float
    seconds: float


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=100)
    parser.add_argument("--rounds", type=int, nargs="+", default=[100, 10_000])
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    measurements: dict[int, list[Measurement]] = {rounds: [] for rounds in options.rounds}
    for _ in range(options.runs):
        for rounds in options.rounds:
            measurements[rounds].append(_measure_resuming(options.sites, rounds))
    print("| Rounds stored | Resuming, MiB | With one more round, MiB | Launcher, MiB | Seconds |")
    print("|---" * 5 + "|")
    for rounds, runs in measurements.items():
        cells = [systems.spread(column, ".1f") for column in zip(*runs, strict=True)]
        print(f"| {rounds:,} | {' | '.join(cells)} |")


def _measure_resuming(sites: int, rounds: int) -> Measurement:
    with systems.new_folder() as folder:
        _run(folder, sites, rounds=2)
        _lengthen(folder / "store", rounds)
        measurement = _run(folder, sites, rounds + 1)
        with (folder / "history.jsonl").open() as history:
            if sum(1 for _ in history) != rounds + 2:
                raise AssertionError("the history lacks rounds")
    return measurement


def _run(folder: Path, sites: int, rounds: int) -> Measurement:
    workload = Workload("1 MB", sites, rounds)
    learner = {"entrypoint": "fedkeel_side:Scoring", "config": asdict(replace(workload, rounds=0))}
    command = [
        sys.executable,
        "-m",
        "fedkeel",
        "run",
        systems.write_manifest(folder, workload, learner=learner),
    ]
    aggregator_log = folder / "logs/aggregator.log"
    aggregator_log.unlink(missing_ok=True)
    started_at = time.monotonic()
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
            resuming_mib = _peak_until_listening(aggregator, aggregator_log)
            whole_run_mib, _ = systems.peaks_until_exit(aggregator)
            systems.require_success(launcher, log)
            launcher_mib, _ = of_launcher.result()
    return Measurement(resuming_mib, whole_run_mib, launcher_mib, time.monotonic() - started_at)


def _peak_until_listening(aggregator: psutil.Process, log: Path) -> float:
    """Return the last reading that was taken before the aggregator let sites in."""
    peak = 0.0
    while reading := systems.peak_mib(Path(f"/proc/{aggregator.pid}/status").read_text()):
        if "is listening" in log.read_text():
            return peak
        peak = reading
        time.sleep(0.002)
    sys.exit(log.read_text())


def _lengthen(store: Path, rounds: int) -> None:
    """Replace the run's closing commit with copies of that of round 2, up to `rounds`."""
    _, record = read_commit((store / record_name(2)).read_bytes())
    progress = record.progress
    for round in range(3, rounds + 1):
        line = progress.line.model_copy(update={"round": round})
        previous = progress.previous.model_copy(update={"round": round - 1})
        model = record.artefacts["model"].model_copy(update={"round": round})
        changes = {
            "progress": replace(progress, line=line, previous=previous),
            "artefacts": record.artefacts | {"model": model},
        }
        (store / record_name(round)).write_bytes(seal(record.model_copy(update=changes)))


if __name__ == "__main__":
    main()
