"""A site's life: stay joined, and do each open task once.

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
from fedkeel.collaborator.inbox import Inbox
from fedkeel.collaborator.outbox import Outbox
from fedkeel.collaborator.policy import SitePolicy
from fedkeel.collaborator.process.host import LearnerHost
from fedkeel.collaborator.process.ipc import Build, LearnerSource, Run
from fedkeel.pki.credentials import CredentialsSource
from fedkeel.process import Exit, first_finished
from fedkeel.protocol.tasks import WITHHELD, Order, Outcome, Report, Software, Verdict
from fedkeel.rounds.step import site_result
from fedkeel.spec.pods import IMAGE_FILE_VARIABLE
from fedkeel.tensors.key import trained_key
from fedkeel.tensors.layout import Layout
from fedkeel.transport.channels import CallFailed, Incompatible, Rejected, Uncertified
from fedkeel.transport.chunks import Parcel
from fedkeel.transport.messages import Assignment, Stop, Welcome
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
    lives = [asyncio.create_task(_live(address, credentials, host, source)) for credentials, source in sites]
    try:
        for life in asyncio.as_completed(lives):
            if code := await life:
                return code
        return Exit.DONE
    finally:
        for life in lives:
            life.cancel()
        await asyncio.gather(*lives, return_exceptions=True)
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
    site = _Site(client, host, source, policy, renewer)
    try:
        stop = await first_finished(site.listen(), site.work(), renewer.serve(client))
    finally:
        await client.close()
    if stop is None:
        raise RuntimeError("only listening can come to an end")
    return stop


async def _live(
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
    def process(self, msg: Any, kwargs: Any) -> tuple[str, Any]:
        return f"{(self.extra or {})['site']}: {msg}", {**kwargs, "extra": self.extra}


class _Site:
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
        """With the id of the aggregator that acknowledged each: a restarted one has forgotten."""

    async def listen(self) -> Stop:
        """Return when the aggregator says that the run is over."""
        patience, clock, reason = self._policy.patience_seconds, asyncio.get_running_loop().time, "no answer"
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
            if directive.model:
                self._inbox.offer(directive.orders[-1].model_id, directive.model)
            self._assignment = Assignment(directive.orders, directive.aggregator_id)
            self._answered = {pair for pair in self._answered if pair[1] in directive.orders}
            self._changed.set()
            return
        self.log.info("Joined the federation")
        self._objection, welcome = self._policy.objection(directive), self._policy.adapt(directive)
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
            if not (build := self._build):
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
                # Only for the record, so it is tried once.
                with contextlib.suppress(CallFailed):
                    await self._client.submit(await self._policy.clear(Report(order, Outcome.ABORTED), None))
            return
        (report, tensors), assignment = outcome, self._assignment
        self._log_software(report.software)
        cleared = await self._policy.clear(report, tensors)
        receipt = await self._persist(lambda: self._client.submit(cleared, tensors))
        if report.lacks_room:
            self.log.warning("Waiting to repeat %s: %s", order, report.message)
            await asyncio.sleep(_ROOM_RETRY_SECONDS)
            return
        if report.outcome.failed or receipt.refusal:
            self.log.error("Failed at %s: %s\n%s", order, receipt.refusal or report.message, report.traceback)
        elif report.outcome is Outcome.OK:
            metrics = f": {dict(report.metrics)}" if report.metrics else ""
            self.log.info("Finished %s (%s)%s", order, receipt.verdict, metrics)
            if remarks := site_result(report).message:
                self.log.warning("After %s: %s", order, remarks)
        if (tuned := report.tuned) and tuned.outcome.failed:
            self.log.error("Failed at scoring the trained model: %s\n%s", tuned.message, tuned.traceback)
        if receipt.verdict is Verdict.LATE:
            # A restarted aggregator may yet ask for it, so only the next assignment tells whether it is done.
            await self._wait_while(lambda: self._assignment is assignment and order in assignment.orders)
        else:
            self._answered.add((receipt.aggregator_id, order))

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
        if self._objection:
            return Report(order, Outcome.REFUSED, message=f"{WITHHELD}: {self._objection}"), None
        if not order.kind.is_known:
            return Report(
                order, Outcome.UNKNOWN, message="this site's fedkeel is too old for it; upgrade it"
            ), None
        site, codec, layout = self._source.site, TensorCodec(build.settings.compression.download), None
        if order.model_id:
            layout = await self._persist(lambda: self._inbox.fetch(order, codec))
        if order.kind.uploads and not build.has_own_outbox:
            self._inbox.forget()
        request = Run(site, order, layout.rows() if layout else None)
        done = await self._host.run(build, request, lambda: order in self._assignment.orders, started.set)
        if not done.report.has_tensors:
            return done.report, None
        layout = layout if layout and not done.layout else Layout.from_rows(done.layout or ())
        buffer = (self._host.outboxes if build.has_own_outbox else self._host.inboxes)[site]
        if done.deltas:
            return done.report, Parcel.of(Outbox(buffer, layout, site, order.round).upload(done.deltas))
        key = trained_key("", order.round, site)
        return done.report, Parcel.of_model(layout, buffer.view(layout.nbytes), key)

    async def _persist(self, call: Callable[[], Awaitable[T]]) -> T:
        while True:
            try:
                return await call()
            except CallFailed as error:
                await self._wait_to_retry(error)

    async def _wait_to_retry(self, error: CallFailed) -> None:
        if not isinstance(error, Uncertified):
            # A site often starts before its aggregator does.
            is_news = self._build or self._has_waited
            self.log.log(
                logging.WARNING if is_news else logging.INFO, "Waiting for the aggregator: %s", error
            )
            self._has_waited = True
        await self._renewer.wait_while_expired()
        await asyncio.sleep(_RETRY_SECONDS)
        await self._client.wait_until_connected(_COMPLAIN_EVERY_SECONDS)
