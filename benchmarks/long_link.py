"""fedkeel and plain TCP over long links. It runs in a network namespace of its own, so it needs `unshare`.

The case `rounds` times rounds at 50 ms of round-trip delay. The case `gigabit` measures the rate of large
transfers on a link of 1 Gbit/s with 150 ms.
"""

import argparse
import os
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

import noise
import systems
from fedkeel.pki.authority import Authority
from tun_link import FAR, NEAR, open_link
from workload import MODELS, Workload

ROUND_TRIP_SECONDS = 0.05
REPEATS = 3
SMALL, LARGE = Workload("1 MB", sites=4, rounds=20), Workload("ResNet-18", sites=1, rounds=6)
GIGABIT = Workload("256 MB", sites=1, rounds=2)
GIGABIT_LINK = {"round_trip_seconds": 0.15, "bits_per_second": 1e9}
RAISED_BUFFER_BYTES = 2**26
_TCP_SETTINGS = Path("/proc/sys/net/ipv4")


@contextmanager
def fedkeel_run(workload: Workload, entrypoint: str, source: Path) -> Iterator[Path]:
    """Yield the results' folder. The processes are started as pods start them, on either side of the link."""
    with systems.new_folder() as folder, ExitStack() as stack:
        now, address = datetime.now(UTC), systems.free_address(NEAR)
        authority = Authority.create(now)

        def start(name: str, *arguments: object) -> subprocess.Popen:
            command = [sys.executable, "-m", "fedkeel", *arguments, "--credentials", folder / name]
            return systems.start(stack, command, systems.python_path(source), folder / f"{name}.log")

        authority.issue_server([FAR], now).write(folder / "aggregator")
        manifest = systems.write_manifest(
            folder, workload, learner={"entrypoint": entrypoint, "config": asdict(workload)}
        )
        places = ("--store", folder / "store", "--export", folder, "--scratch", folder)
        start("aggregator", "aggregator", manifest, "--listen", address, *places)
        sites = {}
        for site in (f"site-{n}" for n in range(workload.sites)):
            authority.issue_client(site, now).write(folder / site)
            own = ("--site", site, "--state-dir", folder / site, "--cache-dir", folder / site)
            way = ("--aggregator", address.replace(NEAR, FAR), "--entrypoint", entrypoint)
            sites[site] = start(site, "collaborator", *own, *way)
        for site, process in sites.items():
            systems.require_success(process, folder / f"{site}.log")
        yield folder


def compare(workload: Workload, learner: str, source: Path) -> tuple[str, float, float]:
    ours, floor = [], []
    for _ in range(REPEATS):
        with fedkeel_run(workload, f"fedkeel_side:{learner}", source) as folder:
            ours.append(systems.checked_round_seconds(folder, workload))
        floor.append(systems.tcp(workload, NEAR, FAR).round_seconds)
    return f"{systems.spread(ours)} | {systems.spread(floor)}", *map(statistics.median, (ours, floor))


def rounds(source: Path) -> None:
    with open_link(ROUND_TRIP_SECONDS):
        print("| Workload | fedkeel, s | TCP, s | |\n|---|---|---|---|")
        times, ours, floor = compare(LARGE, "PlusOne", source)
        print(f"| M's model, 1 site | {times} | {floor / ours:.0%} of TCP's rate |", flush=True)
        for name, learner in (("S", "PlusOne"), ("S, with evaluation", "Scoring")):
            times, ours, floor = compare(SMALL, learner, source)
            # TCP's round is one round trip and the transfer time.
            trips = 1 + (ours - floor) / ROUND_TRIP_SECONDS
            print(f"| {name} | {times} | {trips:.1f} round trips and the transfer time |", flush=True)
    print()


def send_noise(workload: Workload, source: Path) -> None:
    with fedkeel_run(workload, "noise:Noise", source) as folder:
        noise.check(workload, folder / "last.safetensors")


def megabits_per_second(workload: Workload, run: Callable[[], object]) -> list[float]:
    """Return the rates of the run's last download and last upload, each from its first packet to its last."""
    with open_link(**GIGABIT_LINK) as link:
        run()
    transfers = (link.last_transfer(is_upload=way, model_bytes=workload.nbytes) for way in (False, True))
    return [8e-6 * workload.nbytes / (transfer.ended - transfer.began) for transfer in transfers]


def gigabit_row(name: str, workload: Workload, source: Path) -> list[str]:
    ours = megabits_per_second(workload, partial(send_noise, workload, source))
    plain = megabits_per_second(workload, partial(systems.tcp, workload, NEAR, FAR))
    limits = [
        int((_TCP_SETTINGS / file).read_text().split()[-1]) / 2**20 for file in ("tcp_wmem", "tcp_rmem")
    ]
    rates = (ours[0], plain[0], ours[1], plain[1])
    return [f"{name}: {limits[0]:g} MiB to send, {limits[1]:g} MiB to receive", *(f"{r:.0f}" for r in rates)]


def gigabit(workload: Workload, source: Path) -> None:
    rows = [gigabit_row("Default", workload, source)]
    for file in (_TCP_SETTINGS / "tcp_wmem", _TCP_SETTINGS / "tcp_rmem"):
        least, initial, _ = file.read_text().split()
        file.write_text(f"{least} {initial} {RAISED_BUFFER_BYTES}")
    rows.append(gigabit_row("Raised", workload, source))
    header = ["TCP's buffers", "fedkeel down, Mbit/s", "TCP down", "fedkeel up, Mbit/s", "TCP up"]
    systems.print_table(header, rows)
    control = (_TCP_SETTINGS / "tcp_congestion_control").read_text().strip()
    print(f"The model has {workload.nbytes / 1e6:.0f} MB. TCP's congestion control is {control}.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--commit", help="default: this checkout")
    parser.add_argument("--cases", nargs="+", choices=["rounds", "gigabit"], default=["rounds", "gigabit"])
    parser.add_argument("--model", choices=MODELS, default=GIGABIT.model, help="for gigabit")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.inside:
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, *sys.argv, "--inside"])
    with systems.source_of(options.commit) as source:
        if "rounds" in options.cases:
            rounds(source)
        if "gigabit" in options.cases:
            gigabit(replace(GIGABIT, model=options.model), source)


if __name__ == "__main__":
    main()
