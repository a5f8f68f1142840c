"""An aggregator's life: bind, resume, serve until released."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

from prometheus_client import start_http_server

from fedkeel.aggregator.coordinator import Coordinator
from fedkeel.aggregator.keeper import ModelKeeper
from fedkeel.aggregator.rpc.control import ControlService
from fedkeel.aggregator.rpc.renewals import Issuer
from fedkeel.aggregator.rpc.service import SiteService
from fedkeel.pki.authority import Authority, hosts_in
from fedkeel.pki.credentials import Credentials, CredentialsSource
from fedkeel.process import Exit, first_finished
from fedkeel.spec.schema import Federation, FederationSpec
from fedkeel.storage.commits import Superseded
from fedkeel.storage.enrolments import Enrolments
from fedkeel.storage.store import open_store
from fedkeel.tensors.staging import Staging
from fedkeel.transport.channels import bind_server

log = logging.getLogger(__name__)

_STOP_GRACE_SECONDS = 0.1
_SWEEP_SECONDS = 10
"""Twice this is less than the 30 s after which Linux writes a changed file to disk."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    store: Path | str
    scratch: Path
    listen: str
    metrics_listen: tuple[str, int] | None = None
    export: Path | None = None
    code: Path | None = None
    authority: Authority | None = None
    """Needed if the spec has the aggregator issue certificates."""
    entries_without_storage: frozenset[str] = frozenset()
    """The collaborators whose state lasts only as long as their pods."""
    linger_seconds: float = 0
    staging_bytes: int = 128 * 2**20


@dataclass(frozen=True)
class Server:
    port: int
    metrics_port: int | None
    finished: asyncio.Task[Exit]


@asynccontextmanager
async def serve(
    federation: Federation, credentials: CredentialsSource, settings: Settings
) -> AsyncIterator[Server]:
    async with AsyncExitStack() as stack:
        issuer = _issuer(federation.spec, credentials(), settings)
        # Bind first, so that a second aggregator on the same port stops before it touches the store.
        server, port = bind_server(settings.listen, issuer.own_credentials if issuer else credentials)
        staging = Staging(settings.staging_bytes, settings.scratch)
        stack.callback(staging.sweep, everything=True)
        stack.callback(asyncio.create_task(_keep_sweeping(staging)).cancel)
        keeper = ModelKeeper(
            federation.spec, settings.store, settings.scratch, settings.export, settings.code, staging
        )
        coordinator = Coordinator(federation, keeper, settings.entries_without_storage)
        stack.push_async_callback(coordinator.close)
        metrics_port = None
        if settings.metrics_listen:
            host, wanted_port = settings.metrics_listen
            exporter, _ = start_http_server(wanted_port, host, coordinator.metrics.registry)
            stack.callback(exporter.server_close)
            stack.callback(exporter.shutdown)
            metrics_port = exporter.server_port
        control = ControlService(coordinator)
        sites = SiteService(coordinator, staging, issuer)
        server.add_generic_rpc_handlers([sites.handler(), control.handler()])
        await coordinator.resume()
        await server.start()
        stack.push_async_callback(server.stop, _STOP_GRACE_SECONDS)
        log.info("Federation %s is listening on port %d", federation.metadata.name, port)
        finished = asyncio.create_task(_run(coordinator, control, settings.linger_seconds))
        stack.callback(finished.cancel)
        yield Server(port, metrics_port, finished)


def _issuer(spec: FederationSpec, credentials: Credentials, settings: Settings) -> Issuer | None:
    if not (seconds := spec.certificate_seconds):
        return None
    if not (authority := settings.authority):
        raise OSError("this spec has the aggregator issue certificates, so it needs --authority")
    hosts = hosts_in(credentials.certificate)
    if address := spec.aggregator.external_address:
        hosts.append(address.rpartition(":")[0])
    enrolments = Enrolments(open_store(settings.store, settings.scratch), authority.fingerprint)
    return Issuer(authority, seconds, hosts, enrolments)


async def _keep_sweeping(staging: Staging) -> None:
    while True:
        await asyncio.sleep(_SWEEP_SECONDS)
        await asyncio.to_thread(staging.sweep)


async def _run(coordinator: Coordinator, control: ControlService, linger_seconds: float) -> Exit:
    try:
        await first_finished(coordinator.work(), control.released.wait())
    except Superseded as error:
        log.error("Stopping: %s", error)
        return Exit.RETRY
    # Prometheus gets a last scrape, and late sites are told to stop.
    await asyncio.sleep(linger_seconds)
    return Exit.DONE
