"""Whose code the CPU runs during rounds, in all of a run's processes. It needs `perf`."""

import re
import shutil
import signal
import subprocess
import sys
from collections import Counter
from contextlib import ExitStack

import systems
from workload import WORKLOADS, Workload

OWNERS = {
    "Kernel": r"^\[kernel",
    "gRPC and TLS": r"cygrpc",
    "libc, mostly copying": r"^libc\.so",
    "Python": r"^(lib)?python",
    "numpy": r"_multiarray_umath|openblas",
    "Other": r"",
}


def samples(workload: Workload) -> Counter:
    """By owner, over the rounds after the second, but for the last tenth."""
    with systems.new_folder() as folder, ExitStack() as stack:
        command = [sys.executable, "-m", "fedkeel", "run", systems.write_manifest(folder, workload)]
        flags = ["--output", folder, f"--workers={workload.sites}"]
        launcher = systems.start(stack, [*command, *flags], systems.LEARNER_PATH, folder / "log")
        first, last = systems.steady_rounds(workload)
        systems.wait_for_round(launcher, folder, first)
        pids = ",".join(str(process.pid) for process in launcher.children(recursive=True))
        record = [
            "perf",
            "record",
            "-N",
            "-e",
            "cpu-clock",
            "-F",
            "499",
            "-p",
            pids,
            "-o",
            folder / "perf.data",
        ]
        recorder = systems.start(stack, record, {}, folder / "perf.log")
        systems.wait_for_round(launcher, folder, last)
        if recorder.poll() is not None:
            sys.exit((folder / "perf.log").read_text())
        recorder.send_signal(signal.SIGINT)
        recorder.wait()
        systems.require_success(launcher, folder / "log")
        systems.checked_round_seconds(folder, workload)
        report = ["perf", "report", "--stdio", "-q", "-F", "sample,dso", "-i", folder / "perf.data"]
        rows = subprocess.run(report, check=True, stdout=subprocess.PIPE, text=True).stdout
    found = Counter()
    for count, library in re.findall(r"^ *(\d+) +(\S+)", rows, re.M):
        found[next(owner for owner, pattern in OWNERS.items() if re.search(pattern, library))] += int(count)
    if not found["Kernel"]:
        sys.exit(
            "perf took no samples in the kernel: set kernel.perf_event_paranoid to 1, or run this as root"
        )
    return found


if __name__ == "__main__":
    if not shutil.which("perf"):
        sys.exit("perf is not installed: Debian has it as linux-perf")
    print(f"| Share of CPU samples | {' | '.join(OWNERS)} | Samples |\n" + "|---" * (len(OWNERS) + 2) + "|")
    for name, workload in WORKLOADS.items():
        found = samples(workload)
        shares = " | ".join(f"{found[owner] / found.total():.0%}" for owner in OWNERS)
        print(f"| {name} | {shares} | {found.total():,} |", flush=True)
