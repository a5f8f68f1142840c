"""Puts an aggregator together, and runs it: bind the port, resume the run, and serve until released."""

import asyncio
import logging
from collections.abc import AsyncIterator, Iterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import CollectorRegistry, start_http_server

from fedkeel.aggregator import warnings
from fedkeel.aggregator.access import Access
from fedkeel.aggregator.driver import Driver
from fedkeel.aggregator.links import Links
from fedkeel.aggregator.monitor import Changes, Monitor
from fedkeel.aggregator.receiving import Receiver
from fedkeel.aggregator.resuming import open_run
from fedkeel.aggregator.roster import Roster
from fedkeel.aggregator.rpc.arrivals import Arrivals
from fedkeel.aggregator.rpc.calls import Gate
from fedkeel.aggregator.rpc.connections import Connections
from fedkeel.aggregator.rpc.control import ControlService
from fedkeel.aggregator.rpc.downloads import DownloadCalls
from fedkeel.aggregator.rpc.joins import Joins
from fedkeel.aggregator.rpc.renewals import Issuer, Renewals
from fedkeel.aggregator.rpc.service import site_service
from fedkeel.aggregator.rpc.uploads import Uploads
from fedkeel.aggregator.site_health import SiteHealth
from fedkeel.aggregator.storage_wait import StorageWait
from fedkeel.aggregator.tracker import Tracker
from fedkeel.aggregator.worker import Worker
from fedkeel.pki.authority import Authority, hosts_in
from fedkeel.pki.credentials import Credentials, CredentialsSource
from fedkeel.process import Exit, first_finished
from fedkeel.rounds.machine import RoundMachine
from fedkeel.spec.schema import Federation, FederationSpec
from fedkeel.storage.commits import Superseded
from fedkeel.storage.enrolments import Enrolments
from fedkeel.storage.store import open_store
from fedkeel.tensors.staging import Staging
from fedkeel.tracking.client import Client
from fedkeel.tracking.entries import run_name
from fedkeel.tracking.mirror import Mirror
from fedkeel.transport import addresses
from fedkeel.transport.channels import bind_server
from fedkeel.workflows.table import workflow_of

log = logging.getLogger(__name__)

_STOP_GRACE_SECONDS = 0.1
_SWEEP_SECONDS = 10
"""The time between sweeps. Two sweeps close an idle scratch file, before Linux writes it to disk at 30 s."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    """Where this aggregator keeps its files and listens. None of it is in the manifest."""

    store: Path | str
    scratch: Path
    listen: str
    metrics_listen: tuple[str, int] | None = None
    export: Path | None = None
    code: Path | None = None
    authority: Authority | None = None
    """The certificate authority, which is needed if the spec has the aggregator issue certificates."""
    entries_without_storage: frozenset[str] = frozenset()
    """The entries of `collaborators` whose sites keep their state only as long as their pods last."""
    linger_seconds: float = 0
    staging_bytes: int = 320 * 2**20
    """The most memory for models, sums and updates. Whatever does not fit lies in scratch files."""


@dataclass(frozen=True)
class Server:
    """An aggregator that is serving."""

    port: int
    metrics_port: int | None
    finished: asyncio.Task[Exit]


@asynccontextmanager
async def serve(
    federation: Federation, credentials: CredentialsSource, settings: Settings
) -> AsyncIterator[Server]:
    spec = federation.spec
    async with AsyncExitStack() as stack:
        issuer = _issuer(spec, credentials(), settings)
        # Bind first, so that a second aggregator on the same port stops before it touches the store.
        server, port = bind_server(settings.listen, issuer.own_credentials if issuer else credentials)

        staging = Staging(settings.staging_bytes, settings.scratch)
        stack.callback(staging.sweep, everything=True)
        stack.callback(asyncio.create_task(_keep_sweeping(staging)).cancel)
        changes = Changes()
        storage_wait = StorageWait(changes.announce)
        store = open_store(settings.store, settings.scratch)
        worker = Worker(spec, store, staging, storage_wait, export=settings.export, code=settings.code)
        stack.push_async_callback(worker.close)
        start = await worker.call(lambda: open_run(spec, store, worker))

        access = Access(spec, start.min_generations)
        without_storage = settings.entries_without_storage
        state_in_pods = {
            site for site, member in access.sites.items() if member.entry.name in without_storage
        }
        machine = RoundMachine(workflow_of(start.setup.spec), start.setup, start.progress, state_in_pods)
        roster = Roster()
        health = SiteHealth()
        links = Links(on_progress=changes.announce, on_slow=worker.downloads.keep_bases)
        unused_settings = spec.unused_settings_warning()

        tracker = None
        if spec.tracking:
            # The tracker's thread gets a store of its own, because a store is not made for two threads.
            own_store = open_store(settings.store, settings.scratch)
            name = run_name(federation, settings.export)
            experiment = spec.tracking.mlflow.experiment or federation.metadata.name
            mirror = Mirror(Client(spec.tracking.mlflow.uri), experiment, name, own_store, settings.scratch)
            tracker = Tracker(mirror, machine, worker.saver.newest_commit, changes.announce)

        def general_warnings() -> Iterator[str]:
            if unused_settings:
                yield unused_settings
            if tracker and tracker.warning:
                yield tracker.warning
            yield from access.warnings()
            yield from worker.disk_space.warnings
            yield from warnings.about_frozen_buffers(spec, worker.models.layout)
            if progress := machine.progress:
                yield from warnings.about_mixed_code(progress)
                yield from warnings.about_pooled_metrics(spec, progress)
                yield from warnings.about_state_generations(access.sites, progress)
                yield from warnings.about_state_in_pods(
                    {*health.with_state, *progress.state_rounds}, state_in_pods
                )

        monitor = Monitor(
            federation,
            machine,
            roster,
            start.past,
            storage_wait=storage_wait,
            changes=changes,
            health=health,
            transfers=links.progress,
            warnings=general_warnings,
        )
        driver = Driver(machine, worker, roster, monitor, spec.participation.deadline_seconds)
        stack.callback(driver.stop_deadline)
        metrics_port = _serve_metrics(settings.metrics_listen, monitor.metrics.registry, stack)

        connections = Connections(port)
        stack.callback(asyncio.create_task(connections.keep_within_limit()).cancel)
        gate = Gate(access, roster, connections)
        control = ControlService(monitor, machine)
        receiver = Receiver(spec, machine, worker.models, worker.db, staging)
        arrivals = Arrivals(roster, driver, receiver, worker.downloads, links)
        sites = site_service(
            Joins(spec, gate, driver, worker.downloads, health, changes, worker.saver.task_statistics),
            DownloadCalls(gate, driver, worker.downloads, links),
            Uploads(gate, driver, arrivals, staging, storage_wait),
            Renewals(spec, gate, issuer),
        )
        server.add_generic_rpc_handlers([sites, control.handler()])
        await driver.start(start.first_event)
        if tracker:
            stack.callback(asyncio.create_task(tracker.follow(driver.ended, monitor.reported)).cancel)
        await server.start()
        stack.push_async_callback(server.stop, _STOP_GRACE_SECONDS)
        log.info("Federation %s is listening on port %d", federation.metadata.name, port)
        finished = asyncio.create_task(_run(driver, control, settings.linger_seconds))
        stack.callback(finished.cancel)
        yield Server(port, metrics_port, finished)


def _issuer(spec: FederationSpec, credentials: Credentials, settings: Settings) -> Issuer | None:
    if not spec.certificate_seconds:
        return None
    if not settings.authority:
        raise OSError("this spec has the aggregator issue certificates, so it needs --authority")
    hosts = hosts_in(credentials.certificate)
    if address := spec.aggregator.external_address:
        host, _ = addresses.split(address)
        hosts.append(host)
    enrolments = Enrolments(open_store(settings.store, settings.scratch), settings.authority.fingerprint)
    return Issuer(settings.authority, spec.certificate_seconds, hosts, enrolments)


def _serve_metrics(
    listen: tuple[str, int] | None, registry: CollectorRegistry, stack: AsyncExitStack
) -> int | None:
    """Return the port, if metrics are served."""
    if listen is None:
        return None
    host, port = listen
    exporter, _ = start_http_server(port, host, registry)
    stack.callback(exporter.server_close)
    stack.callback(exporter.shutdown)
    return exporter.server_port


async def _keep_sweeping(staging: Staging) -> None:
    while True:
        await asyncio.sleep(_SWEEP_SECONDS)
        await asyncio.to_thread(staging.sweep)


async def _run(driver: Driver, control: ControlService, linger_seconds: float) -> Exit:
    try:
        await first_finished(driver.work(), control.released.wait())
    except Superseded as error:
        log.error("Stopping: %s", error)
        return Exit.RETRY
    # Keep serving for a while, so that Prometheus can scrape once more and late sites receive their Stop.
    await asyncio.sleep(linger_seconds)
    return Exit.DONE
