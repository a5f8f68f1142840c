"""The command lines of a local run's processes."""

import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fedkeel.launcher.certificates import Certificates
from fedkeel.logs import FEDERATION_VARIABLE
from fedkeel.spec.schema import Federation
from fedkeel.storage.results import STORE

LOOPBACK = "127.0.0.1"
_BUILD_SECONDS = 60
"""How long one learner may hold up its neighbours, where rounds close early but have no deadline."""


@dataclass(frozen=True, kw_only=True)
class Plan:
    """What `fedkeel run` is asked for."""

    federation: Federation
    code: Path
    output: Path
    fresh: bool
    tensorboard: bool
    metrics_port: int | None
    workers: int | None
    listen: tuple[str, int] | None


@dataclass(frozen=True)
class Command:
    name: str
    arguments: list[str]
    environment: dict[str, str]
    log: Path
    lock: int
    """A descriptor that the process inherits, so that the folder stays locked until the last has ended."""


class Commands:
    def __init__(self, plan: Plan, certificates: Certificates, sites: Sequence[str], lock: int) -> None:
        self._plan = plan
        self._output = plan.output.absolute()
        self._certificates = certificates
        self._sites = sites
        self._lock = lock
        # Sites that each took every core would slow one another down many times over. Sums depend on the
        # number of threads, so it must not follow the number of workers.
        self._environment = {"OMP_NUM_THREADS": str(max(1, _cores() // (len(sites) or 1))), **os.environ}
        self._environment[FEDERATION_VARIABLE] = plan.federation.metadata.name

    def aggregator(self, manifest: Path, listen: str, authority_dir: Path | None) -> Command:
        plan, output = self._plan, self._output
        arguments: list[object] = ["aggregator", manifest, "--listen", listen, "--code", plan.code]
        arguments += ["--credentials", self._certificates.aggregator_folder]
        arguments += ["--store", output / STORE, "--export", output, "--scratch", output]
        arguments += ["--authority", authority_dir] if authority_dir else []
        arguments += ["--metrics-listen", LOOPBACK, plan.metrics_port] if plan.metrics_port else []
        return self._command("the aggregator", "aggregator.log", arguments)

    def workers(self, address: str) -> list[Command]:
        sites = self._sites
        count = min(self._plan.workers or len(sites), len(sites))
        return [
            self._worker(
                f"site {sites[n]}" if count == len(sites) else f"worker {n}", sites[n::count], address
            )
            for n in range(count)
        ]

    def _worker(self, name: str, hosted: Sequence[str], address: str) -> Command:
        arguments: list[object] = ["collaborator", "--aggregator", address, "--code", self._plan.code]
        arguments += ["--entrypoint", self._plan.federation.spec.learner.entrypoint]
        participation = self._plan.federation.spec.participation
        if participation.may_close_early:
            arguments += ["--build-seconds", participation.deadline_seconds or _BUILD_SECONDS]
        for site in hosted:
            folder = self._output / "sites" / site
            arguments += ["--site", site, "--credentials", self._certificates.site_folder(site)]
            arguments += ["--state-dir", folder / "state", "--cache-dir", folder / "cache"]
        return self._command(name, f"{name.replace(' ', '-')}.log", arguments)

    def _command(self, name: str, log: str, arguments: list[object]) -> Command:
        words = [sys.executable, "-P", "-m", "fedkeel", *map(str, arguments), "--exit-with-stdin"]
        return Command(name, words, self._environment, self._output / "logs" / log, self._lock)


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
