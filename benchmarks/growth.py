"""How time and memory grow with the number of sites, the rule and the model."""

import re
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path

import psutil

import systems
from workload import WORKLOADS, Workload

M = replace(WORKLOADS["M"], rounds=12)
RUNS = {
    "10 MB, 8 sites": lambda: systems.fedkeel(Workload("10 MB", sites=8, rounds=12)),
    "10 MB, 80 sites": lambda: systems.fedkeel(Workload("10 MB", sites=80, rounds=12)),
    "1 MB, 1,000 sites, `--workers 2`": lambda: systems.fedkeel(Workload("1 MB", 1000, 6), "--workers=2"),
    "M, Median": lambda: systems.fedkeel(M, aggregation={"method": "Median"}),
    "M, Krum": lambda: systems.fedkeel(M, aggregation={"method": "Krum", "byzantine": 2}),
    "L's model, 4 sites": lambda: systems.fedkeel(Workload("GPT-2", sites=4, rounds=4)),
}


def site_overhead_mib(workload: Workload) -> float:
    """The peaks of a site's two processes, less the two models that the learner holds: given and returned.

    What the processes share counts once.
    """
    with systems.new_folder() as folder, ExitStack() as stack:
        command = [sys.executable, "-m", "fedkeel", "run", systems.write_manifest(folder, workload)]
        launcher = systems.start(stack, [*command, "-o", folder], systems.LEARNER_PATH, folder / "log")
        site = systems.wait_for(
            launcher, lambda: next((c for c in launcher.children() if "site-1" in c.cmdline()), None)
        )
        peaks: dict[int, float] = {}
        shared_mib = 0.0
        while launcher.poll() is None:
            with suppress(OSError, psutil.Error):
                for process in (site, *site.children()):
                    status = Path(f"/proc/{process.pid}/status").read_text()
                    peaks[process.pid] = systems.peak_mib(status) or peaks[process.pid]
                    if found := re.search(r"RssShmem:\s*(\d+)", status):
                        shared_mib = max(shared_mib, int(found[1]) / 1024)
            time.sleep(0.05)
        systems.require_success(launcher, folder / "log")
        systems.checked_round_seconds(folder, workload)
    return sum(peaks.values()) - shared_mib - 2 * workload.nbytes / 2**20


if __name__ == "__main__":
    print("| Run | Round, s | Aggregator, MiB | Its scratch files, MiB |\n|---|---|---|---|")
    for name, run in RUNS.items():
        measure = run()
        sizes = f"{measure.peak_mib:,.0f} | {measure.scratch_mib:,.0f}"
        print(f"| {name} | {measure.round_seconds:#.3g} | {sizes} |", flush=True)
    print("\n| Model | Its size, MiB | A site's overhead, MiB |\n|---|---|---|")
    for model, rounds in (("1 MB", 50), ("ResNet-18", 6), ("GPT-2", 3)):
        workload = Workload(model, sites=2, rounds=rounds)
        print(f"| {model} | {workload.nbytes / 2**20:.0f} | {site_overhead_mib(workload):.0f} |", flush=True)
