"""The folders, certificates and command lines of a local run."""

import errno
import fcntl
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from fedkeel.cli.local import outsiders
from fedkeel.cli.local.certificates import Certificates
from fedkeel.cli.local.ports import reserve_port
from fedkeel.logs import FEDERATION_VARIABLE
from fedkeel.pki.authority import Authority
from fedkeel.pki.invites import DEFAULT_LIFETIME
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
    certificates: Certificates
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
    listen: tuple[str, int] | None,
    warn: Callable[[str], None],
) -> Iterator[Workspace]:
    """Lock the output folder, and issue the certificates that the processes start with."""
    spec = federation.spec
    sites = [site for site, member in members(spec).items() if not member.entry.external]
    outside_address = spec.aggregator.external_address if len(sites) < spec.site_count else None
    if len(sites) < spec.site_count and not outside_address:
        raise LaunchError("external sites need spec.aggregator.externalAddress, the HOST:PORT that they dial")
    bind_host, port = listen or (outsiders.usual_listen(outside_address) if outside_address else (_HOST, 0))
    near_host = _HOST if bind_host == outsiders.EVERY_INTERFACE else bind_host
    with ExitStack() as stack:
        _spare_other_results(output)
        lock = _lock(output, stack, warn)
        private = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedkeel-")))
        (private / "federation.json").write_text(federation.to_json(), encoding="utf-8")
        now, shown_output, output = datetime.now(UTC), output, output.absolute()
        authority_dir = output / "ca" if spec.certificate_seconds else None
        authority = (
            outsiders.lasting_authority(authority_dir, now) if authority_dir else Authority.create(now)
        )
        certificates = Certificates(authority, private, near_host, sites)
        certificates.issue_if_due(now)
        address = f"{near_host}:{(port := _claim_port(bind_host, port, stack))}"
        if outside_address:
            invites = shown_output / "invites"
            for site, path in outsiders.write_invites(
                spec, outside_address, authority, output / _STORE, invites, now
            ):
                warn(
                    f"Send {path} to the site {site}, and to nobody else. "
                    f"It works once, for {DEFAULT_LIFETIME.days} days."
                )
        # Sites that each took every core would slow one another down many times over. Sums depend on the
        # number of threads, so it must not follow the number of workers.
        environment = {"OMP_NUM_THREADS": str(max(1, _cores() // (len(sites) or 1))), **os.environ}
        environment[FEDERATION_VARIABLE] = federation.metadata.name

        def command(name: str, log: str, *arguments: object) -> Command:
            words = [sys.executable, "-P", "-m", "fedkeel", *map(str, arguments), "--exit-with-stdin"]
            return Command(name, words, environment, output / "logs" / log, lock)

        def host(number: int, hosted: list[str]) -> Command:
            name = f"site {hosted[0]}" if count == len(sites) else f"worker {number}"
            arguments: list[object] = ["collaborator", "--aggregator", address, "--code", code]
            arguments += ["--entrypoint", federation.spec.learner.entrypoint]
            for site in hosted:
                arguments += ["--site", site, "--credentials", certificates.site_folder(site)]
                arguments += ["--state-dir", output / "sites" / site / "state"]
                arguments += ["--cache-dir", output / "sites" / site / "cache"]
            return command(name, f"{name.replace(' ', '-')}.log", *arguments)

        count = min(workers or len(sites), len(sites))
        yield Workspace(
            address,
            certificates,
            command(
                "the aggregator",
                "aggregator.log",
                *("aggregator", private / "federation.json", "--credentials", certificates.aggregator_folder),
                *(
                    "--listen",
                    f"{bind_host}:{port}",
                    "--store",
                    output / _STORE,
                    "--export",
                    output,
                    "--scratch",
                    output,
                ),
                *("--code", code),
                *(("--authority", authority_dir) if authority_dir else ()),
                *(
                    ("--metrics-listen", _HOST, _claim_port(_HOST, metrics_port, stack))
                    if metrics_port
                    else ()
                ),
            ),
            [host(number, sites[number::count]) for number in range(count)],
            len(sites[:: count or 1]),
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


def _claim_port(host: str, port: int, stack: ExitStack) -> int:
    try:
        return reserve_port(host, port, stack)
    except OSError as error:
        where = f"port {port}" if host == _HOST else f"{host}:{port}"
        raise LaunchError(f"cannot listen on {where} ({error.strerror}); choose another") from None


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
