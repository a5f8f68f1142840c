"""The command lines of a local run's processes."""

import json
import os
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from fedkeel.launcher.certificates import Certificates
from fedkeel.launcher.debugger import LentTerminal
from fedkeel.launcher.plan import Plan
from fedkeel.launcher.workers import Machine
from fedkeel.logs import FEDERATION_VARIABLE, PRINTED_VARIABLE
from fedkeel.spec.parties import sets_pods
from fedkeel.storage.results import STORE
from fedkeel.transport import addresses

_BUILD_SECONDS = 60
"""How long a worker's sites wait for one learner to be built, if rounds close early with no deadline."""


@dataclass(frozen=True)
class Command:
    """Everything that is needed to start one process."""

    name: str
    arguments: list[str]
    environment: dict[str, str]
    log: Path
    lock: int
    """A descriptor that the process inherits, so that the folder stays locked until the last has ended."""
    streams: tuple[int, ...] = ()
    """More descriptors that it inherits, which are for its learner."""


class Commands:
    """Builds the commands for the aggregator, and for the workers that host the sites."""

    def __init__(self, plan: Plan, certificates: Certificates, sites: Sequence[str], lock: int) -> None:
        self._plan = plan
        self._output = plan.output.absolute()
        self._certificates = certificates
        self._lock = lock
        # Sites that each took every core would slow one another down many times over. The cores are divided
        # by sites and not by workers, because floating-point results depend on the number of threads.
        threads = max(1, Machine.this().cores // max(1, len(sites)))
        self._environment = {"OMP_NUM_THREADS": str(threads), **os.environ}
        self._environment[FEDERATION_VARIABLE] = plan.federation.metadata.name
        if plan.federation.spec.learner.command:
            # Sites that start torchrun would otherwise all take its default port.
            self._environment.setdefault("PET_STANDALONE", "1")
            # Each rank has all its site's threads, which must not spin while the rank waits for the others.
            self._environment.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        if plan.logs:
            self._environment[PRINTED_VARIABLE] = str(self._output / "logs")
            # A script's output would otherwise appear only once its buffer is full.
            self._environment["PYTHONUNBUFFERED"] = "1"

    def import_from(self, folder: Path) -> None:
        """Put this folder on the import path of the processes."""
        places = [str(folder), self._environment.get("PYTHONPATH", "")]
        self._environment["PYTHONPATH"] = os.pathsep.join(filter(None, places))

    def aggregator(self, manifest: Path, listen: str, authority_dir: Path | None) -> Command:
        plan = self._plan
        output = self._output
        arguments: list[object] = ["aggregator", manifest, "--listen", listen, "--code", plan.code]
        arguments += ["--credentials", self._certificates.aggregator_folder]
        arguments += ["--store", output / STORE, "--export", output, "--scratch", output]
        if authority_dir:
            arguments += ["--authority", authority_dir]
        if plan.metrics_port:
            arguments += ["--metrics-listen", addresses.loopback(), plan.metrics_port]
        return self._command("the aggregator", "aggregator.log", arguments)

    def workers(self, address: str, sites: Sequence[str], count: int, folder: Path) -> list[Command]:
        """Spread the sites evenly over at most `count` workers.

        A worker that may have several sites reads them from a file in `folder`, because thousands of sites do
        not fit on a command line.
        """
        if count >= len(sites):
            return [self._worker_of(site, address) for site in sites]
        commands = []
        for number in range(count):
            file = folder / f"worker-{number}.json"
            file.write_text(json.dumps([self._places_of(site) for site in sites[number::count]]), "utf-8")
            commands.append(self._worker(f"worker {number}", ["--sites-file", str(file)], address))
        return commands

    def debugged_worker(self, address: str, terminal: LentTerminal) -> Command:
        """Return the worker of the site that has the terminal. Its learner prints there, not to a file."""
        command = self._worker_of(terminal.site, address)
        environment = {**command.environment, **terminal.environment, PRINTED_VARIABLE: ""}
        return replace(command, environment=environment, streams=terminal.streams)

    def _worker_of(self, site: str, address: str) -> Command:
        _, credentials, state, cache = self._places_of(site)
        hosted = ["--site", site, "--credentials", credentials, "--state-dir", state, "--cache-dir", cache]
        return self._worker(f"site {site}", hosted, address)

    def _places_of(self, site: str) -> tuple[str, str, str, str]:
        """Return the site's name, and the folders of its credentials, its state and its cache."""
        folder = self._output / "sites" / site
        return site, str(self._certificates.site_folder(site)), str(folder / "state"), str(folder / "cache")

    def _worker(self, name: str, hosted: Sequence[str], address: str) -> Command:
        arguments: list[object] = ["collaborator", "--aggregator", address, "--code", self._plan.code]
        arguments += self._plan.federation.spec.learner.code_arguments
        if sets_pods(self._plan.federation.spec.collaborators):
            arguments += ["--pods", 1]
        participation = self._plan.federation.spec.participation
        if participation.may_close_early:
            arguments += ["--build-seconds", participation.deadline_seconds or _BUILD_SECONDS]
        arguments += hosted
        return self._command(name, f"{name.replace(' ', '-')}.log", arguments)

    def _command(self, name: str, log: str, arguments: list[object]) -> Command:
        words = [sys.executable, "-P", "-m", "fedkeel", *map(str, arguments), "--exit-with-stdin"]
        return Command(name, words, self._environment, self._output / "logs" / log, self._lock)
