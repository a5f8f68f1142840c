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
from fedkeel.collaborator.process.ipc import Build, Done, LearnerSource, Run, layout_from
from fedkeel.pki.credentials import CredentialsSource
from fedkeel.process import Exit, first_finished
from fedkeel.protocol.tasks import Kind, Order, Outcome, Report, Software, Verdict
from fedkeel.rounds.scoring import remarks_on
from fedkeel.spec.pods import IMAGE_FILE_VARIABLE
from fedkeel.tensors.bundle import BundleLayout
from fedkeel.tensors.key import trained_key
from fedkeel.tensors.shared_buffer import SharedBuffer
from fedkeel.tensors.stored import MemoryRegion, StoredBundle
from fedkeel.transport.channels import CallFailed, Incompatible, Rejected, Uncertified
from fedkeel.transport.chunks import Parcel
from fedkeel.transport.first_release import without_pooled_metrics
from fedkeel.transport.heartbeat import Heartbeat
from fedkeel.transport.incoming import Garbled
from fedkeel.transport.messages import Assignment, Receipt, Stop, Welcome
from fedkeel.transport.renewal import Renewer
from fedkeel.transport.site_client import SiteClient
from fedkeel.transport.site_transfers import Outgoing

T = TypeVar("T")

_RETRY_SECONDS = 0.2
_DISK_FULL_RETRY_SECONDS = 2
_COMPLAIN_EVERY_SECONDS = 30


class GaveUp(Exception):
    """The aggregator has been out of reach for longer than the site waits. The message is the last error."""


async def run_sites(
    address: str, sites: Sequence[tuple[CredentialsSource, LearnerSource]], host: LearnerHost | None = None
) -> Exit:
    """Run these sites in one process until all finish or one fails. Then close the host of their learners."""
    host = host or LearnerHost(source.site for _, source in sites)
    heartbeat = Heartbeat()
    tasks = [
        asyncio.create_task(_run_site(address, credentials, host, source, heartbeat))
        for credentials, source in sites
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


async def run_session(
    renewer: Renewer,
    host: LearnerHost,
    source: LearnerSource,
    policy: SitePolicy,
    heartbeat: Heartbeat | None = None,
) -> Stop:
    """Run one site's session until the run ends. Raises Rejected, Incompatible or GaveUp."""
    client = SiteClient(
        renewer.address,
        renewer.credentials,
        source.site,
        renewer.proxy,
        lambda: host.is_building(source.site),
        heartbeat,
        renewer.server_name,
    )
    session = _Session(client, host, source, policy, renewer)
    try:
        stop = await first_finished(session.listen(), session.work(), renewer.serve(client))
    finally:
        await client.close()
    if stop is None:
        raise RuntimeError("work() or the certificate renewer returned, but only listen() may")
    return stop


async def _run_site(
    address: str,
    credentials: CredentialsSource,
    host: LearnerHost,
    source: LearnerSource,
    heartbeat: Heartbeat,
) -> Exit:
    log = _SiteLog(logging.getLogger(__name__), {"site": source.site})
    try:
        renewer = Renewer(address, source.site, credentials(), reread=credentials)
        await run_session(renewer, host, source, SitePolicy(), heartbeat)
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
        self._refusal_reason: str | None = None
        self._inbox = Inbox(client, host.inboxes[source.site])
        self._build: Build | None = None
        self._statistics_json = ""
        self._never_evaluates = False
        self._has_waited = False
        self._software = Software()
        self._has_first_release_aggregator = False
        self._assignment = Assignment()
        self._changed = asyncio.Event()
        self._running: tuple[Order, asyncio.Timeout] | None = None
        """The order that is being done, and the timeout that aborts it if the aggregator withdraws it."""
        self._answered: set[tuple[str, Order]] = set()
        """The finished orders, each with the id of the aggregator process that accepted its report.

        A restarted aggregator has a new id, so its orders are done again.
        """

    async def listen(self) -> Stop:
        """Stay joined, and return the Stop that ends the run. Raise GaveUp if the aggregator stays away."""
        give_up_after = self._policy.give_up_after_seconds
        clock = asyncio.get_running_loop().time
        reason = "no answer"
        try:
            # The timeout runs only while the site is not connected: at the start, and from a failed call on.
            async with asyncio.timeout(give_up_after) as timeout:
                while True:
                    try:
                        async for directive in self._client.join():
                            timeout.reschedule(None)
                            if isinstance(directive, Stop):
                                self.log.info("%s", directive.message)
                                self._assignment = Assignment()
                                return directive
                            if isinstance(directive, Assignment):
                                self._on_assignment(directive)
                            else:
                                self._on_welcome(directive)
                    except CallFailed as error:
                        if give_up_after and timeout.when() is None:
                            timeout.reschedule(clock() + give_up_after)
                        reason = str(error)
                        await self._wait_to_retry(error)
        except TimeoutError:
            raise GaveUp(reason) from None

    def _on_assignment(self, assignment: Assignment) -> None:
        orders = assignment.orders
        self._statistics_json = assignment.statistics_json or self._statistics_json
        # A small model comes with the assignment. It is the input of the last order.
        if assignment.model and orders[-1].input:
            self._inbox.offer(orders[-1].input, assignment.model)
        self._assignment = Assignment(orders, assignment.aggregator_id, cohort_json=assignment.cohort_json)
        self._answered = {
            (aggregator_id, order) for aggregator_id, order in self._answered if order in orders
        }
        if self._running:
            order, withdrawal = self._running
            if not withdrawal.expired():
                withdrawal.reschedule(None if order in orders else asyncio.get_running_loop().time())
        self._changed.set()

    def _on_welcome(self, received: Welcome) -> None:
        self._has_first_release_aggregator = not received.paces_transfers
        self.log.info("Joined the federation")
        self._refusal_reason = self._policy.refusal_reason(received)
        welcome = self._policy.adapt(received)
        self._build = Build(
            source=self._source,
            index=welcome.index,
            count=welcome.count,
            seed=welcome.seed,
            config=welcome.config,
            settings=welcome.settings,
            masking=self._policy.masking_terms(received),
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
        cohort_json = self._assignment.cohort_json if order.kind is Kind.MASK else ""
        outcome = await self._perform_unless_withdrawn(build, order, cohort_json, started)
        if outcome is None:
            self.log.info("Aborted %s: the aggregator no longer wants it", order)
            if started.is_set():
                # This report is only for the history, so it is not repeated if it gets lost.
                with contextlib.suppress(CallFailed):
                    aborted = await self._policy.prepare_to_send(Report(order, Outcome.ABORTED), None)
                    await self._client.submit(aborted)
            return
        report, tensors = outcome
        if self._has_first_release_aggregator:
            report = without_pooled_metrics(report)
        assignment = self._assignment
        self._log_software(report.software)
        outgoing = await self._policy.prepare_to_send(report, tensors, cohort_json)
        upload = self._with_base(build, order, tensors)
        receipt = await self._retry(lambda: self._client.submit(outgoing, upload))
        if report.is_disk_full:
            self.log.warning("Waiting to repeat %s: %s", order, report.message)
            await asyncio.sleep(_DISK_FULL_RETRY_SECONDS)
            return
        self._log_outcome(report, receipt)
        if receipt.verdict is Verdict.LATE:
            # Do not mark a late order as done, because a restarted aggregator may still need it. Wait for the
            # next assignment instead.
            await self._wait_while(lambda: self._assignment is assignment and order in assignment.orders)
        else:
            self._answered.add((receipt.aggregator_id, order))

    def _with_base(self, build: Build, order: Order, tensors: Parcel | None) -> Outgoing | None:
        if tensors is None:
            return None
        has_base = order.kind is Kind.TRAIN and not build.settings.compression.upload.is_lossy
        return Outgoing(tensors, self._inbox.content_of(order.input) if has_base else None)

    def _log_outcome(self, report: Report, receipt: Receipt) -> None:
        order = report.order
        if report.outcome.failed or receipt.refusal:
            self.log.error("Failed at %s: %s\n%s", order, receipt.refusal or report.message, report.traceback)
        elif report.outcome is Outcome.OK:
            metrics = f": {report.own_values}" if report.own_values else ""
            self.log.info("Finished %s (%s)%s", order, receipt.verdict, metrics)
            if remarks := remarks_on(report):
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

    async def _perform_unless_withdrawn(
        self, build: Build, order: Order, cohort_json: str, started: asyncio.Event
    ) -> tuple[Report, Parcel | None] | None:
        withdrawal = asyncio.timeout(None)
        try:
            async with withdrawal:
                self._running = order, withdrawal
                return await self._perform(build, order, cohort_json, started)
        except TimeoutError:
            if withdrawal.expired():
                return None
            raise
        finally:
            self._running = None

    async def _perform(
        self, build: Build, order: Order, cohort_json: str, started: asyncio.Event
    ) -> tuple[Report, Parcel | None]:
        """Do the order, and return its report and its upload, if any."""
        if reason := self._refusal_reason or self._policy.objection_to(order):
            return refusal(order, reason), None
        if not order.kind.is_known:
            message = "this site's fedkeel is too old for it; upgrade it"
            return Report(order, Outcome.UNKNOWN, message=message), None
        received = BundleLayout({})
        reference = None if order.kind.scores and self._never_evaluates else order.input
        if reference:
            codec = TensorCodec(build.settings.compression.download)
            try:
                received = await self._retry(lambda: self._inbox.fetch(reference, codec))
            except Garbled as error:
                message = f"the download was garbled twice: {error}; check the memory of both machines"
                return Report(order, Outcome.EXCEPTION, message=message), None
        # Keeping the input takes memory for a second model, which pays only on a slow link.
        keeps_input = self._client.has_slow_link
        layout = received.text if reference else None
        request = Run(self._source.site, order, layout, keeps_input, self._statistics_json, cohort_json)
        uses_outbox = build.uses_outbox(request)
        if order.kind.uploads and not uses_outbox:
            self._inbox.forget()
        done = await self._host.run(build, request, lambda: order in self._assignment.orders, started.set)
        if order.kind is Kind.CONFIGURE:
            self._never_evaluates = done.never_evaluates
        if not done.report.has_tensors:
            return done.report, None
        buffers = self._host.outboxes if uses_outbox else self._host.inboxes
        return done.report, self._parcel_of(done, buffers[self._source.site], received)

    def _parcel_of(self, done: Done, buffer: SharedBuffer, received: BundleLayout) -> Parcel:
        site = self._source.site
        round = done.report.order.round
        layout = layout_from(done.layout) if done.layout else received
        if done.deltas:
            return Parcel.of(Outbox(buffer, layout, site, round).upload(done.deltas))
        bundle = StoredBundle(layout, MemoryRegion(buffer.view(layout.nbytes)))
        return Parcel.of_bundle(bundle, trained_key("", round, site))

    async def _retry(self, call: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                return await call()
            except CallFailed as error:
                await self._wait_to_retry(error)

    async def _wait_to_retry(self, error: CallFailed) -> None:
        if not isinstance(error, Uncertified):
            # The first wait is no cause for a warning, because a site often starts before its aggregator.
            has_joined = self._build is not None
            level = logging.WARNING if has_joined or self._has_waited else logging.INFO
            self.log.log(level, "Waiting for the aggregator: %s", error)
            self._has_waited = True
        await self._renewer.wait_while_expired()
        await asyncio.sleep(_RETRY_SECONDS)
        await self._client.wait_until_connected(_COMPLAIN_EVERY_SECONDS)
