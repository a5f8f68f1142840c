"""Runs one workload once, on fedkeel, Flower or plain TCP, and checks the outcome. Linux only."""

import compileall
import itertools
import json
import os
import re
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass
from datetime import UTC, datetime
from pathlib import Path

import psutil
from safetensors.numpy import load_file

from fedkeel.pki.authority import Authority
from workload import Workload

HERE = Path(__file__).absolute().parent
LOOPBACK = "127.0.0.1"
LEARNER_PATH = {"PYTHONPATH": os.pathsep.join([str(HERE), *filter(None, [os.environ.get("PYTHONPATH")])])}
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
    """The median time between the ends of rounds, so the first round is not in it."""
    peak_mib: float
    """The server's."""
    scratch_mib: float = 0
    """The most that fedkeel's scratch files held. They lie in the page cache, which is not in `peak_mib`."""
    largest_error: float = 0
    """How far the worst value of fedkeel's last model lies from the exact one."""


@contextmanager
def new_folder() -> Iterator[Path]:
    # In the working folder, because /tmp may be memory, where commits would cost nothing.
    with tempfile.TemporaryDirectory(dir=".", prefix=".benchmark-") as folder:
        yield Path(folder).absolute()


@contextmanager
def source_of(commit: str | None) -> Iterator[Path]:
    """Yield the compiled runtime folder of a commit, or with None that of this checkout."""
    with new_folder() as folder:
        source = HERE.parent / "runtime"
        if commit:
            archive = subprocess.check_output(["git", "archive", commit, "runtime"], cwd=HERE.parent)
            subprocess.run(["tar", "-x", "--no-same-owner"], input=archive, cwd=folder, check=True)
            source = folder / "runtime"
        compileall.compile_dir(source, quiet=1)
        yield source


def python_path(source: Path) -> dict[str, str]:
    """Return the environment in which a process runs the fedkeel in `source`, and finds the learners here."""
    return {"PYTHONPATH": f"{source}{os.pathsep}{HERE}"}


def write_manifest(folder: Path, workload: Workload, **more: object) -> Path:
    spec = {
        "rounds": workload.rounds,
        "learner": {"entrypoint": "fedkeel_side:PlusOne", "config": asdict(workload)},
        "collaborators": [{"name": "site", "replicas": workload.sites}],
    }
    return write_spec(folder, spec | more)


def write_spec(folder: Path, spec: Mapping[str, object]) -> Path:
    head = {"apiVersion": "fedkeel.io/v1alpha1", "kind": "Federation", "metadata": {"name": "benchmark"}}
    (path := folder / "federation.json").write_text(json.dumps(head | {"spec": spec}))
    return path


def fedkeel(workload: Workload, *flags: str, source: Path | None = None, **spec: object) -> Measure:
    """`source` is the runtime folder of another version of fedkeel to run."""
    path = python_path(source) if source else LEARNER_PATH
    # Give each site processes of its own, as the systems that fedkeel is compared with do.
    if not any(flag.startswith("--workers") for flag in flags):
        flags = (*flags, f"--workers={workload.sites}")
    with new_folder() as folder, ExitStack() as stack:
        command = [sys.executable, "-m", "fedkeel", "run", write_manifest(folder, workload, **spec)]
        launcher = start(stack, [*command, "--output", folder, *flags], path, folder / "launcher.log")
        aggregator = wait_for(
            launcher, lambda: next((c for c in launcher.children() if "aggregator" in c.cmdline()), None)
        )
        peaks = peaks_until_exit(aggregator)
        require_success(launcher, folder / "launcher.log")
        error = workload.largest_error(load_file(folder / "last.safetensors"))
        return Measure(checked_round_seconds(folder, workload), *peaks, error)


def checked_round_seconds(output: Path, workload: Workload) -> float:
    workload.check(load_file(output / "last.safetensors"))
    history = [json.loads(line) for line in (output / "history.jsonl").read_text().splitlines()]
    for line in history[1:]:
        if sum(tasks["train"]["outcome"] == "ok" for tasks in line["sites"].values()) != workload.sites:
            raise AssertionError(f"not every site took part in round {line['round']}")
    return statistics.median(line["seconds"] for line in history[2:])


def flower(workload: Workload, python: Path) -> Measure:
    return server_and_clients(workload, [python, HERE / "flower_side.py"], FLOWER_ENVIRONMENT)


def tcp(workload: Workload, host: str = LOOPBACK, seen_as: str = LOOPBACK) -> Measure:
    return server_and_clients(workload, [sys.executable, HERE / "tcp_side.py"], {}, host, seen_as)


def server_and_clients(
    workload: Workload,
    script: list,
    environment: Mapping[str, str],
    host: str = LOOPBACK,
    seen_as: str = LOOPBACK,
) -> Measure:
    with new_folder() as folder, ExitStack() as stack:
        now, address = datetime.now(UTC), free_address(host)
        (authority := Authority.create(now)).issue_server([host], now).write(folder)
        authority.issue_client("site", now).write(folder / "client")

        def side(role: str, address: str) -> psutil.Popen:
            command = [*script, role, address, folder, json.dumps(asdict(workload))]
            return start(stack, command, {**environment, "FLWR_HOME": str(folder)}, folder / f"{role}.log")

        server = side("server", address)
        wait_until_listening(server)
        for _ in range(workload.sites):
            side("client", address.replace(host, seen_as))
        require_success(server, folder / "server.log")
        seconds, status = json.loads((folder / "result.json").read_text())
        return Measure(statistics.median(seconds), peak_mib(status))


def free_address(host: str) -> str:
    with socket.create_server((host, 0)) as probe:
        return f"{host}:{probe.getsockname()[1]}"


def start(stack: ExitStack, command: list, environment: Mapping[str, str], log: Path) -> psutil.Popen:
    output = stack.enter_context(log.open("ab"))
    process = stack.enter_context(
        psutil.Popen(command, env={**os.environ, **environment}, stdout=output, stderr=subprocess.STDOUT)
    )
    stack.callback(lambda: process.poll() is None and process.terminate())
    return process


def wait_for(process: psutil.Popen, find: Callable[[], object]) -> object:
    while process.poll() is None:
        if found := find():
            return found
        time.sleep(0.05)
    sys.exit(f"{process.args} ended early")


def wait_until_listening(server: psutil.Popen) -> None:
    wait_for(server, lambda: any(c.status == "LISTEN" for c in server.net_connections()))


def steady_rounds(workload: Workload) -> tuple[int, int]:
    return 2, workload.rounds - max(1, workload.rounds // 10)


def wait_for_round(launcher: psutil.Popen, output: Path, round: int) -> None:
    # The history has as many lines as there are rounds committed.
    history = output / "history.jsonl"
    wait_for(launcher, lambda: history.exists() and history.read_bytes().count(b"\n") >= round)


def peak_mib(status: str) -> float:
    """0 for a process that has ended."""
    return int(found[1]) / 1024 if (found := re.search(r"VmHWM:\s*(\d+)", status)) else 0


def peaks_until_exit(process: psutil.Process) -> tuple[float, float]:
    """The kernel keeps the peak of memory, and scratch files last seconds, so a glance will do."""
    peak, scratch_bytes, place = 0.0, 0, Path(f"/proc/{process.pid}")
    with suppress(OSError):
        for tick in itertools.count():
            if not (found := peak_mib((place / "status").read_text())):
                break
            peak = found
            with suppress(OSError):
                files = [link.stat() for link in (place / "fd").iterdir()] if tick % 10 == 0 else []
                scratch_bytes = max(scratch_bytes, sum(file.st_size for file in files if not file.st_nlink))
            time.sleep(0.05)
    return peak, scratch_bytes / 2**20


def require_success(process: psutil.Popen, log: Path) -> None:
    if process.wait():
        sys.exit(log.read_text())


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    lines = [f"| {' | '.join(map(str, cells))} |" for cells in (header, *rows)]
    print(lines[0], "|---" * len(header) + "|", *lines[1:], sep="\n", end="\n\n", flush=True)


def spread(values: Sequence[float], form: str = "#.3g") -> str:
    return f"{statistics.median(values):{form}} ({min(values):{form}} to {max(values):{form}})"
