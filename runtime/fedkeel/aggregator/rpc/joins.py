"""The Join call, over which a site receives its tasks for the whole run, and the beats that keep it open."""

import asyncio
import logging
import math
from collections.abc import Callable

from fedkeel.aggregator.downloads import Downloads
from fedkeel.aggregator.driver import Driver
from fedkeel.aggregator.monitor import Changes
from fedkeel.aggregator.roster import Session
from fedkeel.aggregator.rpc.calls import Code, Context, Gate, claims, refuse
from fedkeel.aggregator.rpc.transfer_limits import max_unasked_bytes
from fedkeel.aggregator.site_health import SiteHealth
from fedkeel.protocol.references import Reference
from fedkeel.protocol.tasks import Kind, Order
from fedkeel.rounds.endings import Ending
from fedkeel.rounds.events import SiteJoined, SiteLeft
from fedkeel.spec.members import Member
from fedkeel.spec.schema import FederationSpec
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.status.result_files import LAST
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport import messages
from fedkeel.workflows.table import workflow_of

log = logging.getLogger(__name__)

_PUSHES_AT_ONCE = 8
"""A limit on memory: each push holds two copies of a small model until the kernel has taken it."""
_PUSH_SLOT_SECONDS = 0.05
"""A push gives up its slot after this long, so that a slow or frozen site does not hold up the others."""


class Joins:
    """Keeps track of which sites are connected, and tells the driver."""

    def __init__(
        self,
        spec: FederationSpec,
        gate: Gate,
        driver: Driver,
        downloads: Downloads,
        health: SiteHealth,
        changes: Changes,
        task_statistics: Callable[[], str],
    ) -> None:
        self._task_statistics = task_statistics
        self._spec = spec
        self._gate = gate
        self._driver = driver
        self._downloads = downloads
        self._health = health
        self._changes = changes
        self._push_slots = asyncio.Semaphore(_PUSHES_AT_ONCE)

    async def join(self, request: pb.JoinRequest, context: Context) -> None:
        gate = self._gate
        if gate.access.issues_certificates and messages.RENEW not in request.features:
            claimed, _ = claims(context)
            reason = f"{claimed!r:.80} has a fedkeel that is too old to renew certificates; upgrade it"
            await refuse(context, reason, Code.UNIMPLEMENTED)
        site, instance = await gate.authorize(context)
        welcome = await welcome_for(self._spec, gate.access.sites[site], request, context)
        stream = _Stream(
            site, request, context, self._spec, gate, self._driver, self._downloads, self._push_slots
        )
        log.info("%s joined", site, extra={"site": site})
        try:
            try:
                # An external site may be revoked, so no other site's beats may keep its call open.
                is_external = bool(gate.access.sites[site].entry.external)
                with gate.roster.session(site, instance, is_alone=is_external) as session:
                    self._note_arrival(site, request, session)
                    if await stream.serve(session, welcome, self._task_statistics):
                        return
            finally:
                self._note_departure(site)
            # The site has fallen silent. It is taken off the roster first, because these two steps may wait
            # for long on its dead connection.
            if stream.pushing:
                await stream.pushing
            await context.abort(
                Code.UNAVAILABLE, f"nothing was heard from {site} for {messages.SILENCE_SECONDS} s"
            )
        finally:
            if stream.pushing:
                stream.pushing.cancel()

    async def beat(self, request: pb.BeatRequest, context: Context) -> pb.BeatReply:
        site, _ = await self._gate.authorize(context)
        if self._health.beat(site, is_building=request.is_building):
            self._changes.announce()
        return pb.BeatReply()

    def _note_arrival(self, site: str, request: pb.JoinRequest, session: Session) -> None:
        if session.is_new_process:
            self._health.restarted(site)
        self._driver.send(SiteJoined(site, builds_first=Kind.CONFIGURE in request.features))
        self._changes.announce()

    def _note_departure(self, site: str) -> None:
        log.info("%s left", site, extra={"site": site})
        has_joined_again = self._gate.roster.is_connected(site)
        if not has_joined_again:
            self._health.left(site, self._driver.machine.orders_for(site))
            self._driver.send(SiteLeft(site))
        self._changes.announce()


async def welcome_for(
    spec: FederationSpec, member: Member, request: pb.JoinRequest, context: Context
) -> messages.Welcome:
    """Return what a site is told first, or refuse a site whose fedkeel cannot take part in this run."""
    site = member.name
    if request.protocol_version != messages.PROTOCOL_VERSION:
        await refuse(
            context,
            f"{site} speaks protocol {request.protocol_version} and the aggregator speaks "
            f"{messages.PROTOCOL_VERSION}; install the same fedkeel release on both",
            Code.UNIMPLEMENTED,
        )
    settings = SiteSettings.of(spec)
    if lacking := [name for name in settings.needed_features() if name not in request.features]:
        reason = f"{site} has a fedkeel that is too old for {' and '.join(lacking)}; upgrade it"
        await refuse(context, reason, Code.UNIMPLEMENTED)
    uploading_sites = math.ceil(spec.participation.sample_fraction * spec.site_count)
    return messages.Welcome(
        member.index, member.count, spec.seed, member.config, settings, max_unasked_bytes(uploading_sites)
    )


class _Stream:
    """One site's open Join call.

    A small download is pushed with the assignment, which saves the site a call.
    """

    def __init__(
        self,
        site: str,
        request: pb.JoinRequest,
        context: Context,
        spec: FederationSpec,
        gate: Gate,
        driver: Driver,
        downloads: Downloads,
        push_slots: asyncio.Semaphore,
    ) -> None:
        self._site = site
        self._context = context
        self._spec = spec
        self._gate = gate
        self._driver = driver
        self._downloads = downloads
        self._push_slots = push_slots
        # Require beats from a site that is pushed models, or whose certificate can be revoked. This call may
        # outlast its certificate, but the certificate of each beat is checked anew.
        beats_or_takes_pushes = messages.BEAT in request.features or messages.PUSH in request.features
        must_beat = gate.access.issues_certificates or beats_or_takes_pushes
        self._silence_seconds = messages.SILENCE_SECONDS if must_beat else None
        # Under a lossy codec nothing is pushed, because what a site gets depends on the model that it holds.
        self._takes_pushes = messages.PUSH in request.features and not spec.compression.download.is_lossy
        self._pushed: Reference | None = None
        self._has_statistics = False
        self.pushing: asyncio.Task[None] | None = None

    async def serve(self, session: Session, welcome: messages.Welcome, statistics: Callable[[], str]) -> bool:
        """Return True when the run has ended, and False when the site has fallen silent."""
        machine = self._driver.machine
        if not machine.ending:
            await self._write(welcome)
        while not machine.ending:
            session.wake.clear()
            if session.replaced:
                # If a newer copy of the site has joined, this ends the call for good.
                await self._gate.authorize(self._context, is_under_way=True)
                # Otherwise the same copy has joined twice. The other Join may be a dead one that arrived
                # late, so the site is told to try again.
                await self._context.abort(Code.UNAVAILABLE, f"{self._site} has joined again")
            if not await self._assign(session, statistics()):
                return False
            if not await session.until(session.wake, self._silence_seconds):
                return False
        # A site that exited before the status shows the ending would be taken for lost, and be restarted.
        if not await session.until(self._driver.announced, self._silence_seconds):
            return False
        await self._write(self._stop(machine.ending))
        return True

    def _stop(self, ending: Ending) -> messages.Stop:
        """Return the Stop for a site. It omits the ending's message, which may quote another site's error."""
        message = "The run has succeeded" if ending.succeeded else "The run has failed"
        return messages.Stop(
            message, not ending.succeeded, without_models=LAST not in workflow_of(self._spec).result_files
        )

    async def _assign(self, session: Session, statistics: str) -> bool:
        """Send the site its assignment. Return False if it falls silent meanwhile."""
        orders = self._driver.hand_out(self._site)
        news = "" if self._has_statistics else statistics
        self._has_statistics = bool(statistics)
        cohort = self._driver.machine.phase.cohort_json if orders else ""
        assignment = messages.Assignment(orders, self._driver.id, self._chunk_to_push(orders), news, cohort)
        if not assignment.model:
            await self._write(assignment)
            return True
        pushed = asyncio.Event()
        async with self._push_slots:
            self.pushing = asyncio.create_task(self._write(assignment))
            self.pushing.add_done_callback(lambda _: pushed.set())
            await asyncio.wait([self.pushing], timeout=_PUSH_SLOT_SECONDS)
        # Watch for silence during the push too, because a frozen site may never read all of it.
        if not await session.until(pushed, self._silence_seconds):
            return False
        await self.pushing
        return True

    def _chunk_to_push(self, orders: tuple[Order, ...]) -> bytes:
        download = self._downloads.current
        if not (self._takes_pushes and orders and download):
            return b""
        is_news = download.reference == orders[-1].input and download.reference != self._pushed
        max_bytes = max_unasked_bytes(len(self._driver.machine.busy_sites))
        if not is_news or not download.whole.fits_one_chunk(max_bytes):
            return b""
        self._pushed = download.reference
        self._driver.transferred(bytes_down=len(download.only_chunk))
        return download.only_chunk

    async def _write(self, directive: messages.Directive) -> None:
        await self._context.write(messages.write_directive(directive))
