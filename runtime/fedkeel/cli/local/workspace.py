"""The folders, certificates and command lines of a local run."""

import errno
import fcntl
import os
import socket
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from fedkeel.pki.authority import Authority
from fedkeel.pki.credentials import OBSERVER_NAME, Credentials
from fedkeel.spec.members import members
from fedkeel.spec.schema import Federation
from fedkeel.storage.results import BEST, HISTORY, LAST

_HOST = "127.0.0.1"
_STORE = "store"


class LaunchError(Exception):
    """The run cannot start or go on. The message says why."""


@dataclass(frozen=True)
class Command:
    name: str
    arguments: list[str]
    environment: dict[str, str]
    log: Path


@dataclass(frozen=True)
class Workspace:
    address: str
    observer: Credentials
    aggregator: Command
    sites: list[Command]
    sites_per_process: int


@contextmanager
def open_workspace(
    federation: Federation, code: Path, output: Path, metrics_port: int | None, workers: int | None
) -> Iterator[Workspace]:
    """Lock the output folder, and issue certificates that last as long as this launch."""
    with ExitStack() as stack:
        _spare_other_results(output)
        _lock(output, stack)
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

        def command(name: str, log: str, *arguments: object) -> Command:
            words = [sys.executable, "-P", "-m", "fedkeel", *map(str, arguments), "--exit-with-stdin"]
            return Command(name, words, environment, output / "logs" / log)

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


def _lock(output: Path, stack: ExitStack) -> None:
    try:
        for name in ("logs", _STORE):
            (output / name).mkdir(parents=True, exist_ok=True)
        fcntl.flock(stack.enter_context((output / ".lock").open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        raise LaunchError(
            f"another fedkeel run is using {output}; stop it, or choose another --output"
        ) from None
    except OSError as error:
        # Some network file systems have no locks. The store still lets only one aggregator commit.
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.ENOTSUP):
            raise LaunchError(
                f"cannot write to {output} ({error.strerror}); choose another --output"
            ) from None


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
