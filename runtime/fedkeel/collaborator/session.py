"""A site's session with the aggregator: it stays joined, and does each open task once.

Listening and working run side by side. A broken connection therefore interrupts no task: the site
joins again, and a task is aborted only when an assignment no longer lists it.
"""

import asyncio
import contextlib
import logging
import os
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from fedkeel.codec.tensor_codec import TensorCodec
from fedkeel.collaborator.failures import refusal
from fedkeel.collaborator.inbox import Inbox
from fedkeel.collaborator.outbox import Outbox
from fedkeel.collaborator.policy import SitePolicy
from fedkeel.collaborator.process.host import LearnerHost
from fedkeel.collaborator.process.ipc import Build, Done, LearnerSource, Run
from fedkeel.pki.credentials import CredentialsSource
from fedkeel.process import Exit, first_finished
from fedkeel.protocol.tasks import Order, Outcome, Report, Software, Verdict
from fedkeel.rounds.scoring import site_result
from fedkeel.spec.pods import IMAGE_FILE_VARIABLE
from fedkeel.tensors.bundle import Bundle, BundleLayout
from fedkeel.tensors.key import trained_key
from fedkeel.transport.channels import CallFailed, Incompatible, Rejected, Uncertified
from fedkeel.transport.chunks import Parcel
from fedkeel.transport.messages import Assignment, Receipt, Stop, Welcome
from fedkeel.transport.renewal import Renewer
from fedkeel.transport.site_client import SiteClient

T = TypeVar("T")

_RETRY_SECONDS = 0.2
_ROOM_RETRY_SECONDS = 2
_COMPLAIN_EVERY_SECONDS = 30


class GaveUp(Exception):
    """The aggregator has been out of reach for longer than the site waits. The message is the last error."""


async def collaborate(
    address: str, sites: Sequence[tuple[CredentialsSource, LearnerSource]], host: LearnerHost | None = None
) -> Exit:
    """Work as these sites until all are done or one cannot go on. Then close the host of their learners."""
    host = host or LearnerHost(source.site for _, source in sites)
    tasks = [
        asyncio.create_task(_run_site(address, credentials, host, source)) for credentials, source in sites
    ]
    try:
        for finished in asyncio.as_completed(tasks):
            if code := await finished:
                return code
        return Exit.DONE
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await host.close()


async def take_part(renewer: Renewer, host: LearnerHost, source: LearnerSource, policy: SitePolicy) -> Stop:
    """Work as one site until the run ends. Raises Rejected, Incompatible or GaveUp."""
    client = SiteClient(
        renewer.address,
        renewer.credentials,
        source.site,
        renewer.proxy,
        lambda: host.is_building(source.site),
    )
    session = _Session(client, host, source, policy, renewer)
    try:
        stop = await first_finished(session.listen(), session.work(), renewer.serve(client))
    finally:
        await client.close()
    if stop is None:
        raise RuntimeError("only listening can come to an end")
    return stop


async def _run_site(
    address: str, credentials: CredentialsSource, host: LearnerHost, source: LearnerSource
) -> Exit:
    log = _SiteLog(logging.getLogger(__name__), {"site": source.site})
    try:
        await take_part(
            Renewer(address, source.site, credentials(), reread=credentials), host, source, SitePolicy()
        )
    except Rejected as error:
        log.error("The aggregator at %s turned this site away: %s", address, error)
        return Exit.RETRY
    except Incompatible as error:
        log.error("Cannot work with the aggregator at %s: %s", address, error)
        return Exit.FATAL
    return Exit.DONE


class _SiteLog(logging.LoggerAdapter[logging.Logger]):
    """Starts each message with the site's name, because several sites may share a process."""

    def process(self, msg: Any, kwargs: Any) -> tuple[str, Any]:
        return f"{(self.extra or {})['site']}: {msg}", {**kwargs, "extra": self.extra}


class _Session:
    """One site. `listen` keeps its assignment up to date, and `work` does what that lists."""

    def __init__(
        self,
        client: SiteClient,
        host: LearnerHost,
        source: LearnerSource,
        policy: SitePolicy,
        renewer: Renewer,
    ) -> None:
        self.log = _SiteLog(logging.getLogger(__name__), {"site": source.site})
        self._client = client
        self._host = host
        self._source = source
        self._policy = policy
        self._renewer = renewer
        self._objection: str | None = None
        self._inbox = Inbox(client, host.inboxes[source.site])
        self._build: Build | None = None
        self._has_waited = False
        self._software = Software()
        self._assignment = Assignment()
        self._changed = asyncio.Event()
        self._answered: set[tuple[str, Order]] = set()
        """The orders that are done, each with the id of the aggregator that knows.

        A new aggregator asks again.
        """

    async def listen(self) -> Stop:
        """Return when the aggregator says that the run is over."""
        patience = self._policy.patience_seconds
        clock = asyncio.get_running_loop().time
        reason = "no answer"
        try:
            async with asyncio.timeout(patience) as silence:
                while True:
                    try:
                        async for directive in self._client.join():
                            silence.reschedule(None)
                            if isinstance(directive, Stop):
                                self.log.info("%s", directive.message)
                                self._assignment = Assignment()
                                return directive
                            self._hear(directive)
                    except CallFailed as error:
                        if patience and silence.when() is None:
                            silence.reschedule(clock() + patience)
                        reason = str(error)
                        await self._wait_to_retry(error)
        except TimeoutError:
            raise GaveUp(reason) from None

    def _hear(self, directive: Welcome | Assignment) -> None:
        if isinstance(directive, Assignment):
            if directive.model and (pushed := directive.orders[-1].input):
                self._inbox.offer(pushed, directive.model)
            self._assignment = Assignment(directive.orders, directive.aggregator_id)
            self._answered = {pair for pair in self._answered if pair[1] in directive.orders}
            self._changed.set()
            return
        self.log.info("Joined the federation")
        self._objection = self._policy.objection(directive)
        welcome = self._policy.adapt(directive)
        self._build = Build(
            source=self._source,
            index=welcome.index,
            count=welcome.count,
            seed=welcome.seed,
            config=welcome.config,
            settings=welcome.settings,
        )

    async def work(self) -> None:
        while True:
            await self._changed.wait()
            self._changed.clear()
            build = self._build
            if build is None:
                continue
            assignment = self._assignment
            for order in assignment.orders:
                if (assignment.aggregator_id, order) not in self._answered:
                    await self._serve(build, order)
                    self._changed.set()
                    break

    async def _serve(self, build: Build, order: Order) -> None:
        self.log.extra = {"site": self._source.site, "round": order.round}
        started = asyncio.Event()
        withdrawal = self._wait_while(lambda: order in self._assignment.orders)
        outcome = await first_finished(self._perform(build, order, started), withdrawal)
        if outcome is None:
            self.log.info("Aborted %s: the aggregator no longer wants it", order)
            if started.is_set():
                # This report is only for the history, so it is not repeated if it gets lost.
                with contextlib.suppress(CallFailed):
                    await self._client.submit(await self._policy.clear(Report(order, Outcome.ABORTED), None))
            return
        report, tensors = outcome
        assignment = self._assignment
        self._log_software(report.software)
        cleared = await self._policy.clear(report, tensors)
        receipt = await self._retry(lambda: self._client.submit(cleared, tensors))
        if report.is_disk_full:
            self.log.warning("Waiting to repeat %s: %s", order, report.message)
            await asyncio.sleep(_ROOM_RETRY_SECONDS)
            return
        self._log_outcome(report, receipt)
        if receipt.verdict is Verdict.LATE:
            # A restarted aggregator may yet ask for it, so only the next assignment tells whether it is done.
            await self._wait_while(lambda: self._assignment is assignment and order in assignment.orders)
        else:
            self._answered.add((receipt.aggregator_id, order))

    def _log_outcome(self, report: Report, receipt: Receipt) -> None:
        order = report.order
        if report.outcome.failed or receipt.refusal:
            self.log.error("Failed at %s: %s\n%s", order, receipt.refusal or report.message, report.traceback)
        elif report.outcome is Outcome.OK:
            metrics = f": {dict(report.metrics)}" if report.metrics else ""
            self.log.info("Finished %s (%s)%s", order, receipt.verdict, metrics)
            if remarks := site_result(report).message:
                self.log.warning("After %s: %s", order, remarks)
        tuned = report.tuned
        if tuned and tuned.outcome.failed:
            self.log.error("Failed at scoring the trained model: %s\n%s", tuned.message, tuned.traceback)

    def _log_software(self, software: Software) -> None:
        if software in (Software(), self._software):
            return
        if software.device not in ("", self._software.device):
            self.log.info("The learner's module is on the device %s", software.device)
        if os.environ.get(IMAGE_FILE_VARIABLE) and not software.image:
            self.log.warning(
                "The history lacks this site's image until the operator and the kubelet have passed its "
                "digest to the pod. If that takes minutes, check that the operator runs and may patch pods"
            )
        self._software = software

    async def _wait_while(self, holds: Callable[[], bool]) -> None:
        while holds():
            self._changed.clear()
            await self._changed.wait()

    async def _perform(
        self, build: Build, order: Order, started: asyncio.Event
    ) -> tuple[Report, Parcel | None] | None:
        """Return the report and its upload. The type allows None only so that this can race a withdrawal."""
        if self._objection:
            return refusal(order, self._objection), None
        if not order.kind.is_known:
            message = "this site's fedkeel is too old for it; upgrade it"
            return Report(order, Outcome.UNKNOWN, message=message), None
        received = BundleLayout({})
        if reference := order.input:
            codec = TensorCodec(build.settings.compression.download)
            received = await self._retry(lambda: self._inbox.fetch(reference, codec))
        if order.kind.uploads and not build.has_own_outbox:
            self._inbox.forget()
        request = Run(self._source.site, order, received.rows())
        done = await self._host.run(build, request, lambda: order in self._assignment.orders, started.set)
        if not done.report.has_tensors:
            return done.report, None
        return done.report, self._parcel_of(done, build, received)

    def _parcel_of(self, done: Done, build: Build, received: BundleLayout) -> Parcel:
        site = self._source.site
        round = done.report.order.round
        # An update has the layout that was received. That very object is used, because its headers are
        # cached.
        is_same = done.layout == received.rows()
        layout = received if is_same else BundleLayout.from_rows(done.layout or {})
        buffer = self._host.outboxes[site] if build.has_own_outbox else self._host.inboxes[site]
        if done.deltas:
            return Parcel.of(Outbox(buffer, layout, site, round).upload(done.deltas))
        return Parcel.of_bundle(Bundle(layout, buffer.view(layout.nbytes)), trained_key("", round, site))

    async def _retry(self, call: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                return await call()
            except CallFailed as error:
                await self._wait_to_retry(error)

    async def _wait_to_retry(self, error: CallFailed) -> None:
        if not isinstance(error, Uncertified):
            # The first wait is no cause for a warning, because a site often starts before its aggregator.
            is_news = self._build or self._has_waited
            self.log.log(
                logging.WARNING if is_news else logging.INFO, "Waiting for the aggregator: %s", error
            )
            self._has_waited = True
        await self._renewer.wait_while_expired()
        await asyncio.sleep(_RETRY_SECONDS)
        await self._client.wait_until_connected(_COMPLAIN_EVERY_SECONDS)
