"""The folders, certificates and command lines of a local run."""

import errno
import fcntl
import os
import socket
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from fedkeel.logs import FEDERATION_VARIABLE
from fedkeel.pki.authority import Authority
from fedkeel.pki.credentials import OBSERVER_NAME, Credentials
from fedkeel.spec.members import members
from fedkeel.spec.schema import Federation
from fedkeel.storage.results import BEST, HISTORY, LAST

_HOST = "127.0.0.1"
_STORE = "store"
_ORPHAN_SECONDS = 30


class LaunchError(Exception):
    """The run cannot start or go on. The message says why."""


@dataclass(frozen=True)
class Command:
    name: str
    arguments: list[str]
    environment: dict[str, str]
    log: Path
    lock: int
    """A descriptor that the process inherits, so that the folder stays locked until the last has ended."""


@dataclass(frozen=True)
class Workspace:
    address: str
    observer: Credentials
    aggregator: Command
    sites: list[Command]
    sites_per_process: int


@contextmanager
def open_workspace(
    federation: Federation,
    code: Path,
    output: Path,
    metrics_port: int | None,
    workers: int | None,
    warn: Callable[[str], None],
) -> Iterator[Workspace]:
    """Lock the output folder, and issue certificates that last as long as this launch."""
    with ExitStack() as stack:
        _spare_other_results(output)
        lock = _lock(output, stack, warn)
        private = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedkeel-")))
        (private / "federation.json").write_text(federation.to_json(), encoding="utf-8")
        now, output, sites = datetime.now(UTC), output.absolute(), list(members(federation.spec))
        authority = Authority.create(now)
        authority.issue_server([_HOST], now).write(private / "aggregator")
        for site in sites:
            authority.issue_client(site, now).write(private / "sites" / site)
        address = f"{_HOST}:{_claim_port(0)}"
        # Sites that each took every core would slow one another down many times over. Sums depend on the
        # number of threads, so it must not follow the number of workers.
        environment = {"OMP_NUM_THREADS": str(max(1, _cores() // len(sites))), **os.environ}
        environment[FEDERATION_VARIABLE] = federation.metadata.name

        def command(name: str, log: str, *arguments: object) -> Command:
            words = [sys.executable, "-P", "-m", "fedkeel", *map(str, arguments), "--exit-with-stdin"]
            return Command(name, words, environment, output / "logs" / log, lock)

        def host(number: int, hosted: list[str]) -> Command:
            name = f"site {hosted[0]}" if count == len(sites) else f"worker {number}"
            arguments: list[object] = ["collaborator", "--aggregator", address, "--code", code]
            arguments += ["--entrypoint", federation.spec.learner.entrypoint]
            for site in hosted:
                arguments += ["--site", site, "--credentials", private / "sites" / site]
                arguments += ["--state-dir", output / "sites" / site / "state"]
                arguments += ["--cache-dir", output / "sites" / site / "cache"]
            return command(name, f"{name.replace(' ', '-')}.log", *arguments)

        count = min(workers or len(sites), len(sites))
        yield Workspace(
            address,
            authority.issue_client(OBSERVER_NAME, now),
            command(
                "the aggregator",
                "aggregator.log",
                *("aggregator", private / "federation.json", "--credentials", private / "aggregator"),
                *("--listen", address, "--store", output / _STORE, "--export", output, "--scratch", output),
                *("--code", code),
                *(("--metrics-listen", _HOST, _claim_port(metrics_port)) if metrics_port else ()),
            ),
            [host(number, sites[number::count]) for number in range(count)],
            len(sites[::count]),
        )


def _spare_other_results(output: Path) -> None:
    # Unlike Path.exists, this is simply false for a folder that cannot be read.
    exists = os.path.exists
    if not exists(output / _STORE) and (found := [n for n in (LAST, BEST, HISTORY) if exists(output / n)]):
        raise LaunchError(
            f"{output} holds no run, and its {found[0]} would be overwritten; choose another --output"
        )


def _lock(output: Path, stack: ExitStack, warn: Callable[[str], None]) -> int:
    """One lock keeps out other launchers. The other is for the processes, which outlive a killed one."""
    try:
        for name in ("logs", _STORE):
            (output / name).mkdir(parents=True, exist_ok=True)
        launcher, processes = (
            stack.enter_context((output / name).open("a")).fileno() for name in (".lock", ".processes.lock")
        )
    except OSError as error:
        raise LaunchError(f"cannot write to {output} ({error.strerror}); choose another --output") from None
    if not _try_lock(launcher):
        raise LaunchError(f"another fedkeel run is using {output}; stop it, or choose another --output")
    give_up_at = time.monotonic() + _ORPHAN_SECONDS
    if not _try_lock(processes):
        warn(f"Waiting for the processes of an earlier run in {output} to end")
    while not _try_lock(processes):
        if time.monotonic() > give_up_at:
            raise LaunchError(
                f"processes of an earlier run still use {output}; "
                f"end them (fuser {output / '.processes.lock'} lists them), or choose another --output"
            )
        time.sleep(0.05)
    return processes


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        # Some network file systems have no locks. The store still lets only one aggregator commit.
        return error.errno in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP)
    return True


def _claim_port(port: int) -> int:
    """Check that a port is free; 0 finds one."""
    try:
        with socket.create_server((_HOST, port)) as probe:
            return int(probe.getsockname()[1])
    except OSError as error:
        raise LaunchError(
            f"cannot listen on port {port} ({os.strerror(error.errno or 0)}); choose another"
        ) from None


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
