"""The Join call, over which a site hears of its tasks for the whole run."""

import asyncio
import logging

from fedkeel.aggregator.coordinator import Coordinator
from fedkeel.aggregator.roster import Session
from fedkeel.aggregator.rpc.calls import Code, Context, authorize, claims, refuse
from fedkeel.aggregator.rpc.transfer_limits import max_unasked_bytes
from fedkeel.protocol.tasks import Order
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport import messages

log = logging.getLogger(__name__)

_PUSHES_AT_ONCE = 8
"""Each holds two copies of a small model until the kernel has taken it."""
_PUSH_TURN_SECONDS = 0.05
"""A slow or frozen site holds up the others no longer than this."""


class Joins:
    def __init__(self, coordinator: Coordinator) -> None:
        self._coordinator = coordinator
        self._push_turns = asyncio.Semaphore(_PUSHES_AT_ONCE)

    async def join(self, request: pb.JoinRequest, context: Context) -> None:
        coordinator = self._coordinator
        if coordinator.issues_certificates and messages.RENEW not in request.features:
            reason = (
                f"{claims(context)[0]!r:.80} has a fedkeel that is too old to renew certificates; upgrade it"
            )
            await refuse(context, reason, Code.UNIMPLEMENTED)
        site, instance = await authorize(context, coordinator)
        welcome = await welcome_for(coordinator, site, request, context)
        stream = _Stream(site, request, context, coordinator, self._push_turns)
        log.info("%s joined", site, extra={"site": site})
        try:
            try:
                with coordinator.roster.session(site, instance) as session:
                    coordinator.welcome(site, request.features, session.is_new_process)
                    if await stream.serve(session, welcome):
                        return
            finally:
                log.info("%s left", site, extra={"site": site})
                coordinator.note_departure(site)
            # Only now, because these may wait on the same dead connection.
            if stream.pushing:
                await stream.pushing
            await context.abort(
                Code.UNAVAILABLE, f"nothing was heard from {site} for {messages.SILENCE_SECONDS} s"
            )
        finally:
            if stream.pushing:
                stream.pushing.cancel()


async def welcome_for(
    coordinator: Coordinator, site: str, request: pb.JoinRequest, context: Context
) -> messages.Welcome:
    if request.protocol_version != messages.PROTOCOL_VERSION:
        await refuse(
            context,
            f"{site} speaks protocol {request.protocol_version} and the aggregator speaks "
            f"{messages.PROTOCOL_VERSION}; install the same fedkeel release on both",
            Code.UNIMPLEMENTED,
        )
    spec, member = coordinator.federation.spec, coordinator.members[site]
    settings = SiteSettings.of(spec)
    if lacking := [name for name in settings.needed_features() if name not in request.features]:
        reason = f"{site} has a fedkeel that is too old for {' and '.join(lacking)}; upgrade it"
        await refuse(context, reason, Code.UNIMPLEMENTED)
    return messages.Welcome(
        member.index, member.count, spec.seed, member.config, settings, max_unasked_bytes(spec.site_count)
    )


class _Stream:
    def __init__(
        self,
        site: str,
        request: pb.JoinRequest,
        context: Context,
        coordinator: Coordinator,
        push_turns: asyncio.Semaphore,
    ) -> None:
        self._site = site
        self._context = context
        self._coordinator = coordinator
        self._push_turns = push_turns
        # This call outlasts its certificate, so it is the beats that show the site still to have one.
        beats = coordinator.issues_certificates or {messages.BEAT, messages.PUSH} & set(request.features)
        self._silence_seconds = messages.SILENCE_SECONDS if beats else None
        # Under a lossy codec, what a site gets depends on the model that it holds.
        is_lossy = coordinator.federation.spec.compression.download.is_lossy
        self._takes_models = messages.PUSH in request.features and not is_lossy
        self._max_bytes = max_unasked_bytes(len(coordinator.members))
        self._pushed_id = ""
        self.pushing: asyncio.Task[None] | None = None

    async def serve(self, session: Session, welcome: messages.Welcome) -> bool:
        """True when the run has ended, and False when the site has fallen silent."""
        coordinator, context = self._coordinator, self._context
        if not coordinator.machine.ending:
            await context.write(messages.write_directive(welcome))
        while not (ending := coordinator.machine.ending):
            session.wake.clear()
            if session.replaced:
                await authorize(context, coordinator, is_under_way=True)
                # A Join that was held up on a broken connection has come after this copy's next.
                await context.abort(Code.UNAVAILABLE, f"{self._site} has joined again")
            if not (await self._assign(session) and await session.until(session.wake, self._silence_seconds)):
                return False
        # The reason may quote another site's exception, which is not this site's business.
        stop = messages.Stop(
            f"The run has {'succeeded' if ending.succeeded else 'failed'}", not ending.succeeded
        )
        await context.write(messages.write_directive(stop))
        return True

    async def _assign(self, session: Session) -> bool:
        orders = self._coordinator.hand_out(self._site)
        if not (model := self._model_for(orders)):
            await self._write(orders, b"")
            return True
        await self._push_turns.acquire()
        pushed = asyncio.Event()
        self.pushing = asyncio.create_task(self._write(orders, model))
        self.pushing.add_done_callback(lambda _: pushed.set())
        try:
            await asyncio.wait([self.pushing], timeout=_PUSH_TURN_SECONDS)
        finally:
            self._push_turns.release()
        # A frozen site may never take it all, and has to show as silent nonetheless.
        if has_ended := await session.until(pushed, self._silence_seconds):
            await self.pushing
        return has_ended

    def _model_for(self, orders: tuple[Order, ...]) -> bytes:
        download = self._coordinator.download
        if not (self._takes_models and orders and download) or download.model_id == self._pushed_id:
            return b""
        if orders[-1].model_id != download.model_id or not download.whole.fits_one_chunk(self._max_bytes):
            return b""
        self._pushed_id = download.model_id
        self._coordinator.transferred(bytes_down=len(download.only_chunk))
        return download.only_chunk

    async def _write(self, orders: tuple[Order, ...], model: bytes) -> None:
        await self._context.write(
            messages.write_directive(messages.Assignment(orders, self._coordinator.id, model))
        )
