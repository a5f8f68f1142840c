"""Where a round's time goes: by phase, by process, and against gRPC with nothing on top of it."""

import re
import sys
import urllib.request
from collections import Counter
from contextlib import ExitStack

import psutil

import systems
from workload import WORKLOADS, Workload

ROLES = {
    "aggregator": "aggregator",
    "collaborator": "sites' gRPC",
    "fedkeel.collaborator.process.worker": "learners",
}


def totals(launcher: psutil.Process, port: str) -> Counter:
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    page = opener.open(f"http://{systems.LOOPBACK}:{port}").read().decode()
    found = Counter({p: float(s) for p, s in re.findall(r'phase_seconds_total{.*phase="(\w+)"} (.*)', page)})
    found["rounds"] = float(re.search(r"^fedkeel_rounds_completed\S* (.*)", page, re.M)[1])
    for process in launcher.children(recursive=True):
        found[next(ROLES[word] for word in process.cmdline() if word in ROLES)] += sum(
            process.cpu_times()[:2]
        )
    return found


def fedkeel_ms(workload: Workload) -> dict[str, float]:
    """Means over the rounds after the second, but for the last tenth."""
    port = systems.free_address(systems.LOOPBACK).rpartition(":")[2]
    with systems.new_folder() as folder, ExitStack() as stack:
        command = [sys.executable, "-m", "fedkeel", "run", systems.write_manifest(folder, workload)]
        flags = ["--output", folder, "--metrics-port", port, f"--workers={workload.sites}"]
        launcher, marks = systems.start(stack, [*command, *flags], systems.LEARNER_PATH, folder / "log"), []
        for round in systems.steady_rounds(workload):
            systems.wait_for_round(launcher, folder, round)
            marks.append(totals(launcher, port))
        systems.require_success(launcher, folder / "log")
        systems.checked_round_seconds(folder, workload)
    spent = marks[1] - marks[0]
    return {
        name: 1000 * spent[name] / spent["rounds"] for name in ("sites", "combine", "commit", *ROLES.values())
    }


if __name__ == "__main__":
    heads = [
        "gRPC alone",
        "Phase: sites",
        "Phase: combine",
        "Phase: commit",
        *(f"CPU: {r}" for r in ROLES.values()),
    ]
    print(f"| ms a round | {' | '.join(heads)} |\n" + "|---" * (len(heads) + 1) + "|")
    for name, workload in WORKLOADS.items():
        floor = systems.server_and_clients(workload, [sys.executable, systems.HERE / "grpc_side.py"], {})
        cells = [1000 * floor.round_seconds, *fedkeel_ms(workload).values()]
        print(f"| {name} | {' | '.join(f'{cell:,.{int(cell < 10)}f}' for cell in cells)} |", flush=True)
