"""How soon training resumes after a killed aggregator is back, and how soon a dead site shows."""

import asyncio
import os
import random
import re
import signal
import statistics
import sys
import tempfile
import time
from contextlib import AsyncExitStack
from datetime import datetime
from pathlib import Path

sys.path.insert(0, str(Path(__file__).absolute().parent.parent))

from tests.faults.rig import Rig, until

SITES = "abc"
OUTAGES = (0, 1, 2, 3, 5, 10, 20, 45)
"""Seconds. A site tries less often the longer the aggregator has been away."""


def beginnings(rig: Rig, site: str) -> list[tuple[int, float]]:
    return [(int(r), float(at)) for r, at in re.findall(r"began round (\d+) at (\S+)", rig.log(site))]


async def progress(rig: Rig) -> None:
    first = await rig.status_when(lambda _: True)
    await rig.status_when(lambda status: status.round > first.round + 1)


async def resume(rig: Rig, aggregator, outage: float):
    await progress(rig)
    await asyncio.sleep(random.uniform(0, 0.3))
    aggregator.kill()
    aggregator.wait()
    await asyncio.sleep(outage)
    begun = max(round for site in SITES for round, _ in beginnings(rig, site))
    aggregator = rig.aggregator()
    await progress(rig)
    stamp = re.findall(r"(\S+ \S+) INFO Federation test is listening", rig.log("aggregator"))[-1]
    listening_at = datetime.strptime(stamp, "%Y-%m-%d %H:%M:%S,%f").timestamp()
    firsts = [next(b for b in beginnings(rig, site) if b[1] > listening_at) for site in SITES]
    redone = begun + 1 - min(round for round, _ in firsts)
    return aggregator, max(at for _, at in firsts) - listening_at, redone


async def time_to_show(rig: Rig, site, number: int) -> float:
    await progress(rig)
    await asyncio.sleep(random.uniform(0, 5))
    os.killpg(site.pid, number)
    struck_at = time.monotonic()
    await rig.status_when(lambda status: "waiting for a to connect" in status.message)
    seconds = time.monotonic() - struck_at
    if number == signal.SIGSTOP:
        os.killpg(site.pid, signal.SIGKILL)
    await until(lambda: site.poll() is not None)
    return seconds


def show(what: str, seconds: list[float]) -> None:
    print(f"{what}: median {statistics.median(seconds):.1f} s, worst {max(seconds):.1f} s, of {len(seconds)}")


async def main(folder: Path) -> None:
    async with AsyncExitStack() as stack:
        rig = Rig(folder, stack).write({"seconds": 0.2, "verbose": True}, sites=SITES, rounds=1_000_000)
        aggregator, sites = rig.aggregator(), {name: rig.site(name) for name in SITES}
        delays, redone = [], []
        for outage in OUTAGES:
            aggregator, seconds, rounds = await resume(rig, aggregator, outage)
            delays.append(seconds)
            redone.append(rounds)
        show("From listening until every site trains", delays)
        print(f"Most rounds redone: {max(redone)}")
        for what, number in (("killed", signal.SIGKILL), ("frozen", signal.SIGSTOP)):
            delays = []
            for _ in range(4):
                delays.append(await time_to_show(rig, sites["a"], number))
                sites["a"] = rig.site("a")
            show(f"Until status names a {what} site", delays)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        asyncio.run(main(Path(folder)))
