"""Runs workload M on fedkeel and on tuned Flower, in turn. docs/performance.md has the method. Linux only."""

import argparse
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

import psutil
import workload
from safetensors.numpy import load_file

from fedkeel.pki.authority import Authority

HERE = Path(__file__).absolute().parent
FLOWER_ENVIRONMENT = {
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": "17179869184",
    "MALLOC_ARENA_MAX": "1",
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
}


@dataclass(frozen=True)
class Measure:
    round_seconds: float
    peak_mib: float


def run_fedkeel(folder: Path, rounds: int) -> Measure:
    spec = {
        "rounds": rounds,
        "learner": {"entrypoint": "fedkeel_side:PlusOne"},
        "collaborators": [{"name": "site", "replicas": workload.SITES}],
    }
    manifest = {
        "apiVersion": "fedkeel.io/v1alpha1",
        "kind": "Federation",
        "metadata": {"name": "m"},
        "spec": spec,
    }
    (folder / "m.json").write_text(json.dumps(manifest))
    with ExitStack() as stack:
        command = [sys.executable, "-m", "fedkeel", "run", folder / "m.json", "--output", folder]
        launcher = start(stack, command, {"PYTHONPATH": str(HERE)}, folder / "launcher.log")
        aggregator = wait_for(
            launcher, lambda: next((c for c in launcher.children() if "aggregator" in c.cmdline()), None)
        )
        peak_mib = peak_mib_until_exit(aggregator)
        require_success(launcher, folder / "launcher.log")
    workload.check(load_file(folder / "last.safetensors"), rounds)
    history = [json.loads(line) for line in (folder / "history.jsonl").read_text().splitlines()]
    return Measure(statistics.median(line["seconds"] for line in history if line["round"] > 1), peak_mib)


def run_flower(folder: Path, rounds: int, python: Path) -> Measure:
    now = datetime.now(UTC)
    Authority.create(now).issue_server(["127.0.0.1"], now).write(folder)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with ExitStack() as stack:

        def side(role: str) -> psutil.Popen:
            command = [python, HERE / "flower_side.py", role, f"127.0.0.1:{port}", folder, str(rounds)]
            return start(
                stack, command, FLOWER_ENVIRONMENT | {"FLWR_HOME": str(folder)}, folder / f"{role}.log"
            )

        server = side("server")
        wait_for(server, lambda: next((c for c in server.net_connections() if c.status == "LISTEN"), None))
        for _ in range(workload.SITES):
            side("client")
        peak_mib = peak_mib_until_exit(server)
        require_success(server, folder / "server.log")
    return Measure(statistics.median(json.loads((folder / "seconds.json").read_text())), peak_mib)


def start(stack: ExitStack, command: list, environment: dict[str, str], log: Path) -> psutil.Popen:
    output = stack.enter_context(log.open("ab"))
    process = stack.enter_context(
        psutil.Popen(command, env=os.environ | environment, stdout=output, stderr=subprocess.STDOUT)
    )
    stack.callback(lambda: process.poll() is None and process.terminate())
    return process


def wait_for(process: psutil.Popen, find: Callable[[], object]) -> object:
    while process.poll() is None:
        if found := find():
            return found
        time.sleep(0.05)
    sys.exit(f"{process.args} ended early")


def peak_mib_until_exit(process: psutil.Process) -> float:
    """The kernel keeps the peak, so how often it is read matters only in the last moment."""
    peak_kib = 0
    with suppress(OSError):
        while found := re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text()):
            peak_kib = int(found[1])
            time.sleep(0.05)
    return peak_kib / 1024


def require_success(process: psutil.Popen, log: Path) -> None:
    if process.wait():
        sys.exit(log.read_text())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--flower-python", type=Path, help="a Python with flwr; without it, only fedkeel runs"
    )
    parser.add_argument("--rounds", type=int, default=10)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()
    systems = {"fedkeel": run_fedkeel}
    if options.flower_python:
        systems["Flower"] = lambda folder, rounds: run_flower(folder, rounds, options.flower_python)
    measures: dict[str, list[Measure]] = {name: [] for name in systems}
    for _ in range(options.repeats):
        for name, run in systems.items():
            # In the working folder, because /tmp may be memory, where commits would cost nothing.
            with tempfile.TemporaryDirectory(dir=".", prefix=".benchmark-") as folder:
                measures[name].append(run(Path(folder).absolute(), options.rounds))
    print("| System | Seconds per round (range) | Server's peak MiB |\n|---|---|---|")
    for name, found in measures.items():
        seconds = [measure.round_seconds for measure in found]
        spread = f"{statistics.median(seconds):.2f} ({min(seconds):.2f} to {max(seconds):.2f})"
        print(f"| {name} | {spread} | {max(measure.peak_mib for measure in found):.0f} |")


if __name__ == "__main__":
    main()
