"""Runs a federation whose sites all join from outside, each over a link of its own.

It uses only `fedkeel run` and `fedkeel join`, so it can run any version of fedkeel.
"""

import json
import math
import sys
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import psutil

import systems
from links import CUTS, Meter, Shape, open_links


class TooMuchTraffic(Exception):
    """The links have carried more bytes than the run was allowed."""


@dataclass(frozen=True)
class Outcome:
    """What a run that has succeeded leaves."""

    meters: list[Meter]
    last_models: list[Path]
    """The files of the last model: the aggregator's, and then each site's."""


def site_folders(folder: Path, count: int) -> list[Path]:
    folders = [folder / f"site-{index}" for index in range(count)]
    for site in folders:
        site.mkdir()
    return folders


def run(
    folder: Path,
    *,
    source: Path,
    entrypoint: str,
    config: Mapping[str, object],
    sites: int,
    rounds: int,
    shape: Shape,
    max_bytes: float = math.inf,
) -> Outcome:
    """Run the fedkeel in `source`. Each learner's config also has `link`, the folder of its Meter."""
    address = systems.free_address(systems.LOOPBACK)
    spec = {
        "rounds": rounds,
        "learner": {"entrypoint": entrypoint, "config": config},
        "collaborators": [{"name": "site", "replicas": sites, "external": True}],
        "aggregator": {"externalAddress": address},
    }
    manifest = systems.write_spec(folder, spec)
    output = folder / "output"
    folders = site_folders(folder, sites)
    with ExitStack() as stack:
        proxies = stack.enter_context(open_links(folders, address, shape))
        processes: dict[Path, psutil.Popen] = {}

        def start(log: Path, *arguments: object) -> psutil.Popen:
            command = [sys.executable, "-m", "fedkeel", *arguments]
            processes[log] = systems.start(stack, command, systems.python_path(source), log)
            return processes[log]

        launcher = start(folder / "launcher.log", "run", manifest, "--output", output)
        for site, proxy in zip(folders, proxies, strict=True):
            invite = output / "invites" / f"{site.name}.invite"
            systems.wait_for(launcher, invite.exists)
            own = {"name": site.name, "entrypoint": entrypoint, "config": {"link": str(site)}, "proxy": proxy}
            (site / "site.yaml").write_text(json.dumps(own))
            start(site / "join.log", "join", invite, "--site", site / "site.yaml")
        meters = [Meter(site) for site in folders]
        wait_for_all(processes, meters, max_bytes)
    places = [output, *(site / "state" for site in folders)]
    return Outcome(meters, [place / "last.safetensors" for place in places])


def total_bytes(meters: Sequence[Meter]) -> int:
    return sum(int(meter.counts[:CUTS].sum()) for meter in meters)


def wait_for_all(
    processes: Mapping[Path, psutil.Popen], meters: Sequence[Meter], max_bytes: float = math.inf
) -> None:
    """Wait until every process has succeeded. Exit with the log of the first that fails."""
    running = dict(processes)
    while running:
        time.sleep(0.1)
        if total_bytes(meters) > max_bytes:
            raise TooMuchTraffic
        for log in [log for log, process in running.items() if process.poll() is not None]:
            systems.require_success(running.pop(log), log)
