"""fedkeel and plain TCP over a link with 50 ms of round-trip delay. Needs `unshare`, `ip` and /dev/net/tun.

It runs in a network namespace of its own. Packets for FAR leave through a TUN device, and come back half a
round trip later with their addresses swapped. So the kernel's TCP feels the delay, which a proxy would hide.
"""

import fcntl
import os
import select
import statistics
import struct
import subprocess
import sys
import time
from collections import deque
from contextlib import ExitStack
from dataclasses import asdict
from datetime import UTC, datetime
from multiprocessing import Process

import systems
from fedkeel.pki.authority import Authority
from workload import Workload

NEAR, FAR = "10.9.0.1", "10.9.0.2"
ROUND_TRIP_SECONDS = 0.05
REPEATS = 3
SMALL, LARGE = Workload("1 MB", sites=4, rounds=20), Workload("ResNet-18", sites=1, rounds=6)
_TUNSETIFF, _IFF_TUN_NO_PI = 0x400454CA, 0x1001


def open_link() -> int:
    device = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", b"far", _IFF_TUN_NO_PI))
    for command in (f"address add {NEAR}/24 dev far", "link set far up mtu 9000 txqueuelen 10000"):
        subprocess.run(["ip", *command.split()], check=True)
    return device


def reflect(device: int) -> None:
    under_way: deque[tuple[float, bytes]] = deque()
    while True:
        while under_way and under_way[0][0] <= time.monotonic():
            os.write(device, under_way.popleft()[1])
        seconds = max(0, under_way[0][0] - time.monotonic()) if under_way else None
        if select.select([device], [], [], seconds)[0] and (packet := os.read(device, 2**14))[0] >> 4 == 4:
            # The checksums are sums, so they hold for the swapped addresses too.
            swapped = packet[:12] + packet[16:20] + packet[12:16] + packet[20:]
            under_way.append((time.monotonic() + ROUND_TRIP_SECONDS / 2, swapped))


def fedkeel_seconds(workload: Workload, learner: str) -> float:
    """The processes are started as pods start them, because `fedkeel run` keeps to loopback."""
    with systems.new_folder() as folder, ExitStack() as stack:
        now, address = datetime.now(UTC), systems.free_address(NEAR)
        authority, entrypoint = Authority.create(now), f"fedkeel_side:{learner}"

        def start(name: str, *arguments: object) -> subprocess.Popen:
            command = [sys.executable, "-m", "fedkeel", *arguments, "--credentials", folder / name]
            return systems.start(stack, command, systems.LEARNER_PATH, folder / f"{name}.log")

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
        return systems.checked_round_seconds(folder, workload)


def compare(workload: Workload, learner: str) -> tuple[str, float, float]:
    runs = [
        (fedkeel_seconds(workload, learner), systems.tcp(workload, NEAR, FAR).round_seconds)
        for _ in range(REPEATS)
    ]
    ours, floor = zip(*runs, strict=True)
    return f"{systems.spread(ours)} | {systems.spread(floor)}", *map(statistics.median, (ours, floor))


def main() -> None:
    Process(target=reflect, args=(open_link(),), daemon=True).start()
    print("| Workload | fedkeel, s | TCP, s | |\n|---|---|---|---|")
    times, ours, floor = compare(LARGE, "PlusOne")
    print(f"| M's model, 1 site | {times} | {floor / ours:.0%} of TCP's rate |", flush=True)
    for name, learner in (("S", "PlusOne"), ("S, with evaluation", "Scoring")):
        times, ours, floor = compare(SMALL, learner)
        # TCP's round is one round trip and the transfer time.
        trips = 1 + (ours - floor) / ROUND_TRIP_SECONDS
        print(f"| {name} | {times} | {trips:.1f} round trips and the transfer time |", flush=True)


if __name__ == "__main__":
    if sys.argv[1:] != ["inside"]:
        os.execvp("unshare", ["unshare", "--map-root-user", "--net", sys.executable, __file__, "inside"])
    main()
