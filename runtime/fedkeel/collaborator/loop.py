"""A site's life: stay joined, and do each open task once.

Listening and working run side by side. A broken connection therefore interrupts no task: the site
joins again, and a task is aborted only when an assignment no longer lists it.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

from fedkeel.codec.tensor_codec import Encoded, TensorCodec
from fedkeel.collaborator.exchange import Build, LearnerSource, Run
from fedkeel.collaborator.host import LearnerHost
from fedkeel.pki.credentials import Credentials
from fedkeel.process import Exit, first_finished
from fedkeel.rounds.tasks import Kind, Order, Outcome, Report
from fedkeel.tensors.key import model_key, trained_key
from fedkeel.tensors.layout import Layout
from fedkeel.tensors.stored import MemoryRegion, stored_tensors
from fedkeel.transport.channels import CallFailed, Incompatible, Rejected
from fedkeel.transport.chunks import Unpacker
from fedkeel.transport.messages import Assignment, Stop, Welcome
from fedkeel.transport.site_client import SiteClient

log = logging.getLogger(__name__)
T = TypeVar("T")

_RETRY_SECONDS = 0.2
_COMPLAIN_EVERY_SECONDS = 30


async def collaborate(address: str, credentials: Credentials, source: LearnerSource) -> Exit:
    client, host = SiteClient(address, credentials, source.site), LearnerHost()
    site = _Site(client, host, source)
    try:
        await first_finished(site.listen(), site.work())
    except Rejected as error:
        log.error("The aggregator at %s turned this site away: %s", address, error)
        return Exit.RETRY
    except Incompatible as error:
        log.error("Cannot work with the aggregator at %s: %s", address, error)
        return Exit.FATAL
    finally:
        await client.close()
        await host.close()
    return Exit.DONE


class _Site:
    def __init__(self, client: SiteClient, host: LearnerHost, source: LearnerSource) -> None:
        self._client = client
        self._host = host
        self._source = source
        self._codec = TensorCodec()
        self._build: Build | None = None
        self._assignment = Assignment()
        self._changed = asyncio.Event()
        self._answered: set[tuple[str, Order]] = set()
        """With the id of the aggregator that acknowledged each: a restarted one has forgotten."""
        self._inbox: tuple[str, Layout] | None = None

    async def listen(self) -> None:
        """Return when the aggregator says that the run is over."""
        while True:
            try:
                async for directive in self._client.join():
                    match directive:
                        case Welcome():
                            log.info("Joined the federation")
                            self._build = Build(source=self._source, **vars(directive))
                        case Assignment():
                            self._assignment = directive
                            self._answered = {pair for pair in self._answered if pair[1] in directive.orders}
                            self._changed.set()
                        case Stop(message):
                            log.info("%s", message)
                            return
            except CallFailed as error:
                await self._wait_to_retry(error)

    async def work(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            if not (build := self._build):
                continue
            assignment = self._assignment
            await self._host.prepare(build)
            for order in assignment.orders:
                if (assignment.aggregator_id, order) not in self._answered:
                    await self._serve(build, order)
                    self._changed.set()
                    break

    async def _serve(self, build: Build, order: Order) -> None:
        outcome = await first_finished(self._perform(build, order), self._until_withdrawn(order))
        if outcome is None:
            log.info("Aborted %s: the aggregator no longer wants it", order)
            return
        report, tensors = outcome
        receipt = await self._persist(lambda: self._client.submit(report, tensors))
        self._answered.add((receipt.aggregator_id, order))
        if report.outcome.failed or receipt.refusal:
            log.error("Failed at %s: %s\n%s", order, receipt.refusal or report.message, report.traceback)
        elif report.outcome is Outcome.OK:
            log.info("Finished %s (%s): %s", order, receipt.verdict, dict(report.metrics))

    async def _until_withdrawn(self, order: Order) -> None:
        while order in self._assignment.orders:
            self._changed.clear()
            await self._changed.wait()

    async def _perform(self, build: Build, order: Order) -> tuple[Report, Sequence[Encoded]] | None:
        layout = None if order.kind is Kind.INITIALIZE else await self._persist(lambda: self._fetch(order))
        done = await self._host.run(build, Run(order, layout.rows() if layout else None))
        if not done.report.has_tensors:
            return done.report, ()
        layout = layout or Layout.from_rows(done.layout or ())
        tensors = stored_tensors(layout, MemoryRegion(self._host.outbox.view(layout.nbytes)))
        site = self._source.site
        return done.report, [
            self._codec.compress(trained_key(t.info.name, order.round, site), t) for t in tensors
        ]

    async def _fetch(self, order: Order) -> Layout:
        """Bring the order's model into the inbox, unless it is there from the task before."""
        if self._inbox is None or self._inbox[0] != order.model_id:
            self._inbox = None
            unpacker = Unpacker(
                self._codec,
                lambda name: model_key(name, order.model_round),
                None,
                lambda nbytes: MemoryRegion(self._host.inbox.view(nbytes)),
                watch_values=False,
            )
            await self._client.download(order.model_id, unpacker)
            self._inbox = order.model_id, unpacker.result()[0]
        return self._inbox[1]

    async def _persist(self, call: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                return await call()
            except CallFailed as error:
                await self._wait_to_retry(error)

    async def _wait_to_retry(self, error: CallFailed) -> None:
        log.warning("Waiting for the aggregator: %s", error)
        await asyncio.sleep(_RETRY_SECONDS)
        await self._client.wait_until_connected(_COMPLAIN_EVERY_SECONDS)
