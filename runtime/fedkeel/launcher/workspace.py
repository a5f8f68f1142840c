"""Makes ready what a local run needs: its folder, ports, certificates and invites."""

import errno
import fcntl
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from fedkeel.launcher import invites
from fedkeel.launcher.certificates import Certificates
from fedkeel.launcher.commands import LOOPBACK, Command, Commands, Plan
from fedkeel.launcher.fresh import OldRun
from fedkeel.launcher.ports import reserve_port
from fedkeel.pki.authority import Authority
from fedkeel.pki.invites import DEFAULT_LIFETIME
from fedkeel.spec.members import members
from fedkeel.storage.results import BEST, HISTORY, LAST, STORE

_ORPHAN_SECONDS = 30
_PROCESSES_LOCK = ".processes.lock"


class LaunchError(Exception):
    """The run cannot start or go on. The message says why."""


@dataclass(frozen=True)
class Workspace:
    address: str
    certificates: Certificates
    aggregator: Command
    sites: list[Command]
    sites_per_process: int
    old_run: OldRun


@contextmanager
def open_workspace(plan: Plan, warn: Callable[[str], None]) -> Iterator[Workspace]:
    """Lock the output folder, and issue the certificates that the processes start with."""
    spec, output, now = plan.federation.spec, plan.output.absolute(), datetime.now(UTC)
    sites = [site for site, member in members(spec).items() if not member.entry.external]
    outside_address = spec.aggregator.external_address if len(sites) < spec.site_count else None
    if len(sites) < spec.site_count and not outside_address:
        raise LaunchError("external sites need spec.aggregator.externalAddress, the HOST:PORT that they dial")
    host, port = plan.listen or (invites.usual_listen(outside_address) if outside_address else (LOOPBACK, 0))
    near_host = LOOPBACK if host == invites.EVERY_INTERFACE else host
    with ExitStack() as stack:
        _spare_other_results(plan.output)
        lock = _lock(plan.output, stack, warn)
        port = _claim_port(host, port, stack)
        if plan.metrics_port:
            _claim_port(LOOPBACK, plan.metrics_port, stack)
        old_run = OldRun(plan.output, spec)
        old_run.tidy_up()
        if plan.fresh:
            old_run.set_aside(plan.code)
        private = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedkeel-")))
        (manifest := private / "federation.json").write_text(plan.federation.to_json(), encoding="utf-8")
        authority_dir = output / "ca" if spec.certificate_seconds else None
        authority = invites.lasting_authority(authority_dir, now) if authority_dir else Authority.create(now)
        certificates = Certificates(authority, private, near_host, sites)
        certificates.issue_if_due(now)
        if outside_address:
            for site, path in invites.write_invites(spec, outside_address, authority, plan.output, now):
                warn(
                    f"Send {path} to the site {site}, and to nobody else. "
                    f"It works once, for {DEFAULT_LIFETIME.days} days."
                )
        commands, address = Commands(plan, certificates, sites, lock), f"{near_host}:{port}"
        workers = commands.workers(address)
        aggregator = commands.aggregator(manifest, f"{host}:{port}", authority_dir)
        yield Workspace(address, certificates, aggregator, workers, len(sites[:: len(workers) or 1]), old_run)


def is_under_way(output: Path) -> bool:
    with suppress(OSError), (output / _PROCESSES_LOCK).open("r+") as file:
        return not _try_lock(file.fileno())
    return False


def _spare_other_results(output: Path) -> None:
    # Unlike Path.exists, this is simply false for a folder that cannot be read.
    exists = os.path.exists
    if not exists(output / STORE) and (found := [n for n in (LAST, BEST, HISTORY) if exists(output / n)]):
        raise LaunchError(
            f"{output} holds no run, and its {found[0]} would be overwritten; choose another --output"
        )


def _lock(output: Path, stack: ExitStack, warn: Callable[[str], None]) -> int:
    """One lock keeps out other launchers. The other is for the processes, which outlive a killed one."""
    try:
        for name in ("logs", STORE):
            (output / name).mkdir(parents=True, exist_ok=True)
        launcher, processes = (
            stack.enter_context((output / name).open("a")).fileno() for name in (".lock", _PROCESSES_LOCK)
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
                f"end them (fuser {output / _PROCESSES_LOCK} lists them), or choose another --output"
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
        where = f"port {port}" if host == LOOPBACK else f"{host}:{port}"
        raise LaunchError(f"cannot listen on {where} ({error.strerror}); choose another") from None
