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
from fedkeel.collaborator.inbox import Inbox
from fedkeel.collaborator.outbox import Outbox
from fedkeel.pki.credentials import Credentials
from fedkeel.process import Exit, first_finished
from fedkeel.rounds.tasks import Order, Outcome, Report
from fedkeel.tensors.layout import Layout
from fedkeel.transport.channels import CallFailed, Incompatible, Rejected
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
        self._inbox = Inbox(client, host.inbox)
        self._build: Build | None = None
        self._assignment = Assignment()
        self._changed = asyncio.Event()
        self._answered: set[tuple[str, Order]] = set()
        """With the id of the aggregator that acknowledged each: a restarted one has forgotten."""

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
        if (tuned := report.tuned) and tuned.outcome.failed:
            log.error("Failed at scoring the trained model: %s\n%s", tuned.message, tuned.traceback)

    async def _until_withdrawn(self, order: Order) -> None:
        while order in self._assignment.orders:
            self._changed.clear()
            await self._changed.wait()

    async def _perform(self, build: Build, order: Order) -> tuple[Report, Sequence[Encoded]] | None:
        codec, layout = TensorCodec(build.compression.download), None
        if order.model_id:
            layout = await self._persist(lambda: self._inbox.fetch(order, codec))
        done = await self._host.run(build, Run(order, layout.rows() if layout else None))
        if not done.report.has_tensors:
            return done.report, ()
        layout = layout if layout and not done.layout else Layout.from_rows(done.layout or ())
        return done.report, Outbox(self._host.outbox, layout, self._source.site, order.round).upload(
            done.deltas
        )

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
