"""Prepares what a local run needs: its folder, ports, certificates and invites."""

import errno
import fcntl
import math
import os
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path

from fedkeel import limits
from fedkeel.launcher import invites
from fedkeel.launcher.certificates import Certificates
from fedkeel.launcher.changed_learner import make_way_for_learner
from fedkeel.launcher.commands import Command, Commands
from fedkeel.launcher.debugger import LentTerminal
from fedkeel.launcher.fresh import OldRun
from fedkeel.launcher.plan import Plan
from fedkeel.launcher.ports import reserve_port
from fedkeel.launcher.workers import Machine, worker_count
from fedkeel.pki.authority import Authority
from fedkeel.pki.invites import DEFAULT_LIFETIME
from fedkeel.reports.runs import TO_REPLACE
from fedkeel.spec.members import members
from fedkeel.spec.schema import FederationSpec
from fedkeel.status.result_files import HISTORY
from fedkeel.storage.results import STORE
from fedkeel.transport import addresses
from fedkeel.workflows.table import result_files_of

_ORPHAN_SECONDS = 30
"""How long to wait for the processes of a killed launcher to end."""
_PROCESSES_LOCK = ".processes.lock"


class LaunchError(Exception):
    """The run cannot start or go on. The message says why."""


@dataclass(frozen=True)
class Workspace:
    """A local run that is ready to start, with the commands of its processes."""

    address: str
    certificates: Certificates
    aggregator: Command
    sites: list[Command]
    sites_per_process: int
    script_close_seconds: float
    """The time for the code after a script's loop over its tasks, or 0 if the sites run no script."""
    old_run: OldRun
    local_sites: list[str]
    terminal: LentTerminal | None
    """Under `--debug`, the terminal that one site's learner shares."""


@contextmanager
def open_workspace(plan: Plan, warn: Callable[[str], None]) -> Iterator[Workspace]:
    """Lock the output folder, and issue the certificates that the processes start with."""
    spec = plan.federation.spec
    output = plan.output.absolute()
    now = datetime.now(UTC)
    sites = [site for site, member in members(spec).items() if not member.entry.external]
    has_external_sites = len(sites) < spec.site_count
    external_address = spec.aggregator.external_address if has_external_sites else None
    if has_external_sites and not external_address:
        raise LaunchError("external sites need spec.aggregator.externalAddress, the HOST:PORT that they dial")
    count = worker_count(
        len(sites), plan.workers, Machine.this(), may_close_early=spec.participation.may_close_early
    )
    host, port = _where_to_listen(plan, external_address)
    local_host = addresses.loopback() if host in addresses.EVERY_INTERFACE else host
    with ExitStack() as stack:
        _refuse_foreign_results(plan.output, plan.federation.spec)
        lock = _lock(plan.output, stack, warn)
        port = _claim_port(host, port, stack)
        if plan.metrics_port:
            _claim_port(addresses.loopback(), plan.metrics_port, stack)
        old_run = OldRun(plan.output, spec)
        old_run.tidy_up()
        if plan.fresh:
            old_run.set_aside(plan.code)
        else:
            make_way_for_learner(plan, old_run)
        # The run that starts or goes on here is no longer one that a stopped series may replace.
        (output / TO_REPLACE).unlink(missing_ok=True)
        private = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="fedkeel-")))
        manifest = private / "federation.json"
        manifest.write_text(plan.federation.to_json(), encoding="utf-8")
        authority_dir = output / "ca" if spec.certificate_seconds else None
        authority = invites.lasting_authority(authority_dir, now) if authority_dir else Authority.create(now)
        certificates = Certificates(authority, private, local_host, sites)
        certificates.issue_if_due(now)
        if external_address:
            for site, path in invites.write_invites(spec, external_address, authority, plan.output, now):
                warn(
                    f"Send {path} to the site {site}, and to nobody else. "
                    f"It works once, for {DEFAULT_LIFETIME.days} days."
                )
        commands = Commands(plan, certificates, sites, lock)
        if plan.learner:
            plan.learner.note_in(output)
            plan.learner.write(private / "learner")
            commands.import_from(private / "learner")
        address = addresses.join(local_host, port)
        undebugged = [site for site in sites if site != plan.debug]
        workers = commands.workers(address, undebugged, count, private)
        sites_per_process = max(1, math.ceil(len(undebugged) / max(1, len(workers))))
        terminal = None
        # A baseline leaves out the sites that would only train, and this may be one.
        if plan.debug in sites:
            terminal = LentTerminal(plan.debug, private / "debugger", stack)
            workers.append(commands.debugged_worker(address, terminal))
        aggregator = commands.aggregator(manifest, addresses.join(host, port), authority_dir)
        yield Workspace(
            address=address,
            certificates=certificates,
            aggregator=aggregator,
            sites=workers,
            sites_per_process=sites_per_process,
            script_close_seconds=limits.MAX_SCRIPT_CLOSE_SECONDS if spec.learner.command else 0,
            old_run=old_run,
            local_sites=sites,
            terminal=terminal,
        )


def is_under_way(output: Path) -> bool:
    """Return whether any process of a run still holds the lock on this folder."""
    with suppress(OSError), (output / _PROCESSES_LOCK).open("r+") as file:
        return not _try_lock(file.fileno())
    return False


def _where_to_listen(plan: Plan, external_address: str | None) -> tuple[str, int]:
    if plan.listen:
        return plan.listen
    if external_address:
        return invites.usual_listen(external_address)
    return addresses.loopback(), 0


def _refuse_foreign_results(output: Path, spec: FederationSpec) -> None:
    """Raise LaunchError if the folder has result files but no store, because a run would overwrite them."""
    # Unlike Path.exists, this is simply false for a folder that cannot be read.
    exists = os.path.exists
    if exists(output / STORE):
        return
    for name in (*result_files_of(spec), HISTORY):
        if exists(output / name):
            raise LaunchError(
                f"{output} holds no run, and its {name} would be overwritten; choose another --output"
            )


def _lock(output: Path, stack: ExitStack, warn: Callable[[str], None]) -> int:
    """Lock the output folder, and return the descriptor that the run's processes inherit.

    There are two locks. The first keeps out other launchers. The processes hold the second, because they
    outlive a launcher that is killed.
    """
    try:
        for name in ("logs", STORE):
            (output / name).mkdir(parents=True, exist_ok=True)
        launcher = stack.enter_context((output / ".lock").open("a")).fileno()
        processes = stack.enter_context((output / _PROCESSES_LOCK).open("a")).fileno()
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
        where = f"port {port}" if host == addresses.loopback() else addresses.join(host, port)
        raise LaunchError(f"cannot listen on {where} ({error.strerror}); choose another") from None
