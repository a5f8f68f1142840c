"""Measures the aggregator's memory, page cache and disk while it trains a large bfloat16 model with Yogi.

The aggregator is killed after one of the commits, and resumes. The result is checked bit for bit. Linux only,
and the page cache needs Linux 6.5. The sites need three to five times the model's size in memory.
"""

import argparse
import ctypes
import json
import math
import os
import re
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import psutil

import large_side
import systems
from fedkeel.storage.tensor_files import open_tensors

_CACHESTAT = 451
"""The number of the system call that counts a file's pages in the page cache."""
_SAMPLE_SECONDS = 0.02
_SAMPLES_FOR_A_LOOK_AT_FILES = 25


@dataclass
class Peaks:
    """The most that one aggregator process had at any sample, in bytes."""

    anonymous: float = 0
    resident: float = 0
    """The kernel's own record of the peak, which misses nothing between samples. It includes libraries."""
    page_cache: float = 0
    """Of its scratch files and its store."""
    scratch: float = 0
    store: float = 0


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=int, default=4000)
    parser.add_argument("--sites", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    lives, seconds = measure(options.megabytes, options.sites, options.rounds)
    print("| Aggregator | Anonymous, MiB | Resident, MiB | Page cache, MiB | Scratch, GB | Store, GB |")
    print("|---" * 6 + "|")
    for name, peaks in zip(("Until it is killed", "Resumed"), lives, strict=True):
        memory = [f"{nbytes / 2**20:,.0f}" for nbytes in (peaks.anonymous, peaks.resident, peaks.page_cache)]
        disk = [f"{nbytes / 10**9:.1f}" for nbytes in (peaks.scratch, peaks.store)]
        print(f"| {name} | {' | '.join(memory + disk)} |")
    print(f"Seconds for each round: {', '.join(f'{each:.1f}' for each in seconds)}")


def measure(megabytes: int, sites: int, rounds: int) -> tuple[list[Peaks], list[float]]:
    """Return the peaks before and after the restart, and the seconds that each round took."""
    with systems.new_folder() as folder, ExitStack() as stack:
        gate = folder / "gate"
        config = {"megabytes": megabytes, "gate": str(gate), "holdAt": max(1, rounds - 1)}
        manifest = systems.write_manifest(
            folder,
            systems.Workload("", sites, rounds),
            learner={"entrypoint": "large_side:Shrinking", "config": config},
            collaborators=[{"name": f"site-{n:03}", "config": {"weight": n}} for n in range(1, sites + 1)],
            aggregation={"optimizer": {"name": "Yogi", "learningRate": 0.1}},
        )
        command = [sys.executable, "-m", "fedkeel", "run", manifest, "--output", folder, "--workers=1"]
        log = folder / "launcher.log"
        launcher = systems.start(stack, command, systems.LEARNER_PATH, log)

        first = _next_aggregator(launcher, None)
        before = _watch(first, folder, until=gate.with_suffix(".held"))
        first.kill()
        gate.touch()
        after = _watch(_next_aggregator(launcher, first), folder, until=None)
        systems.require_success(launcher, log)

        _check(folder / "last.safetensors", megabytes, _expected_row(sites, rounds))
        history = [json.loads(line) for line in (folder / "history.jsonl").read_text().splitlines()]
        return [before, after], [line["seconds"] for line in history[1:]]


def _next_aggregator(launcher: psutil.Popen, last: psutil.Process | None) -> psutil.Process:
    def find() -> psutil.Process | None:
        for child in launcher.children():
            with suppress(psutil.Error):
                if child != last and "aggregator" in child.cmdline():
                    return child
        return None

    return systems.wait_for(launcher, find)


def _watch(aggregator: psutil.Process, folder: Path, until: Path | None) -> Peaks:
    """Sample the process until it ends, or until the file `until` exists."""
    peaks = Peaks()
    place = Path(f"/proc/{aggregator.pid}")
    samples = 0
    with suppress(FileNotFoundError, ProcessLookupError):
        while not (until and until.exists()):
            kilobytes = dict(re.findall(r"(\w+):\s*(\d+) kB", (place / "status").read_text()))
            if "RssAnon" not in kilobytes:
                break
            peaks.anonymous = max(peaks.anonymous, 1024 * int(kilobytes["RssAnon"]))
            peaks.resident = 1024 * int(kilobytes["VmHWM"])
            if samples % _SAMPLES_FOR_A_LOOK_AT_FILES == 0:
                _look_at_files(peaks, place, folder)
            samples += 1
            time.sleep(_SAMPLE_SECONDS)
    return peaks


def _look_at_files(peaks: Peaks, process: Path, folder: Path) -> None:
    # A file may be closed or deleted meanwhile. This look is then left out.
    with suppress(OSError):
        scratch = [link for link in (process / "fd").iterdir() if _is_scratch_file(link, folder)]
        stored = list(folder.glob("store/models/*"))
        peaks.scratch = max(peaks.scratch, sum(512 * file.stat().st_blocks for file in scratch))
        peaks.store = max(peaks.store, sum(512 * file.stat().st_blocks for file in stored))
        peaks.page_cache = max(sum(map(_cached_bytes, scratch + stored)), peaks.page_cache)
    if "waiting for disk space" in (log := (folder / "launcher.log").read_text()):
        sys.exit(log)


def _is_scratch_file(link: Path, folder: Path) -> bool:
    return link.readlink().parent == folder and not link.stat().st_nlink


def _cached_bytes(path: Path) -> float:
    whole_file = (ctypes.c_uint64 * 2)()
    pages = (ctypes.c_uint64 * 5)()
    with path.open("rb") as file:
        if ctypes.CDLL(None).syscall(_CACHESTAT, file.fileno(), whole_file, pages, 0):
            return math.nan
    return pages[0] * os.sysconf("SC_PAGE_SIZE")


def _expected_row(sites: int, rounds: int) -> np.ndarray:
    """Work out Yogi with its defaults for one row. Like fedkeel, it keeps m and v in float32."""
    row = large_side.FIRST_ROW
    weights = range(1, sites + 1)
    m = v = np.zeros(len(row))
    for _ in range(rounds):
        x = row.astype(np.float64)
        total = sum(weight * large_side.trained_row(row, weight).astype(np.float64) for weight in weights)
        delta = total / sum(weights) - x
        m = 0.9 * m + (1 - 0.9) * delta
        v = v - (1 - 0.99) * delta**2 * np.sign(v - delta**2)
        row = (x + 0.1 * m / (np.sqrt(v) + 0.001)).astype(row.dtype)
        m = m.astype(np.float32).astype(np.float64)
        v = v.astype(np.float32).astype(np.float64)
    return row


def _check(path: Path, megabytes: int, row: np.ndarray) -> None:
    tensors, _ = open_tensors(path)
    if {name: tensor.shape for name, tensor in tensors.items()} != large_side.shapes(megabytes):
        raise AssertionError("the last model has other tensors than the first")
    for name, tensor in tensors.items():
        for _, block in tensor.blocks(100 * len(row)):
            if (block.view(np.uint16).reshape(-1, len(row)) != row.view(np.uint16)).any():
                raise AssertionError(f"{name} is not what Yogi gives")


if __name__ == "__main__":
    main()
