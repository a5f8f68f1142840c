"""The gRPC handlers for sites. Each one checks the caller's certificate first."""

import asyncio
import contextlib
import logging
import os
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grpc

from fedkeel.aggregator import room
from fedkeel.aggregator.calls import Code, Context, Transfer, refuse, require_name
from fedkeel.aggregator.coordinator import Coordinator
from fedkeel.aggregator.lanes import Lanes
from fedkeel.rounds.screening import screen
from fedkeel.rounds.tasks import Kind, Outcome, Report, Verdict
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.storage.folder import is_disk_full
from fedkeel.tensors.dtypes import TensorError
from fedkeel.tensors.key import trained_key
from fedkeel.tensors.layout import Layout
from fedkeel.tensors.staging import Staging
from fedkeel.tensors.stored import StoredTensor
from fedkeel.transport import chunks, messages
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport.messages import ProtocolError

log = logging.getLogger(__name__)

_CONCURRENT_DECODINGS = 2
"""One small chunk of lossy deltas may unfold to a whole model."""
_MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
"""Model 0 has no size to be held to, and a larger one than this could only fill the scratch folder."""


class SiteService:
    def __init__(self, coordinator: Coordinator, staging: Staging) -> None:
        self._coordinator = coordinator
        self._staging = staging
        self._uploads = Lanes()
        self._downloads = Lanes()
        self._decoders = ThreadPoolExecutor(_CONCURRENT_DECODINGS, "decoder")

    def handler(self) -> grpc.GenericRpcHandler:
        return grpc.method_handlers_generic_handler(
            messages.AGGREGATOR_SERVICE,
            {
                "Join": grpc.unary_stream_rpc_method_handler(
                    self._join, pb.JoinRequest.FromString, pb.Directive.SerializeToString
                ),
                "Download": grpc.unary_stream_rpc_method_handler(
                    self._download, pb.DownloadRequest.FromString
                ),
                "Submit": grpc.stream_stream_rpc_method_handler(
                    self._submit, None, pb.Receipt.SerializeToString
                ),
                "Beat": grpc.unary_unary_rpc_method_handler(
                    self._beat, pb.BeatRequest.FromString, pb.BeatReply.SerializeToString
                ),
            },
        )

    async def _authorize(self, context: Context) -> tuple[str, str]:
        metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
        site, instance = metadata.get(messages.SITE_HEADER, ""), metadata.get(messages.INSTANCE_HEADER, "")
        await require_name(context, site)
        if site not in self._coordinator.members:
            await refuse(context, f"{site!r} is not in spec.collaborators of this federation")
        if self._coordinator.roster.is_outdated(site, instance):
            await context.abort(Code.ABORTED, f"a newer copy of {site} has joined")
        self._coordinator.roster.heard_from(site)
        return site, instance

    async def _beat(self, _: pb.BeatRequest, context: Context) -> pb.BeatReply:
        await self._authorize(context)
        return pb.BeatReply()

    async def _join(self, request: pb.JoinRequest, context: Context) -> None:
        site, instance = await self._authorize(context)
        if request.protocol_version != messages.PROTOCOL_VERSION:
            await context.abort(
                Code.UNIMPLEMENTED,
                f"{site} speaks protocol {request.protocol_version} and the aggregator speaks "
                f"{messages.PROTOCOL_VERSION}; install the same fedkeel release on both",
            )
        coordinator = self._coordinator
        spec, member = coordinator.federation.spec, coordinator.members[site]
        settings = SiteSettings.of(spec)
        if lacking := [name for name in settings.needed_features() if name not in request.features]:
            reason = f"{site} has a fedkeel that is too old for {' and '.join(lacking)}; upgrade it"
            await context.abort(Code.UNIMPLEMENTED, reason)
        welcome = messages.Welcome(member.index, member.count, spec.seed, member.config, settings)
        silence_seconds = messages.SILENCE_SECONDS if messages.BEAT in request.features else None
        log.info("%s joined", site, extra={"site": site})
        try:
            with coordinator.roster.session(site, instance) as session:
                coordinator.welcome(site, request.features, session.is_new_process)
                if not coordinator.machine.ending:
                    await context.write(messages.write_directive(welcome))
                while not (ending := coordinator.machine.ending):
                    session.wake.clear()
                    if session.replaced:
                        await self._authorize(context)
                        # A Join that was held up on a broken connection has come after this copy's next.
                        await context.abort(Code.UNAVAILABLE, f"{site} has joined again")
                    assignment = messages.Assignment(coordinator.hand_out(site), coordinator.id)
                    await context.write(messages.write_directive(assignment))
                    if not await session.until_woken(silence_seconds):
                        break
                else:
                    # The reason may quote another site's exception, which is not this site's business.
                    stop = messages.Stop(f"The run has {'succeeded' if ending.succeeded else 'failed'}")
                    await context.write(messages.write_directive(stop))
                    return
        finally:
            log.info("%s left", site, extra={"site": site})
            coordinator.note_departure(site)
        # Only now, because this may wait on the same dead connection.
        await context.abort(Code.UNAVAILABLE, f"nothing was heard from {site} for {silence_seconds} s")

    async def _download(self, request: pb.DownloadRequest, context: Context) -> None:
        site, _ = await self._authorize(context)
        download = self._coordinator.download
        if download is None or download.model_id != request.model_id:
            await context.abort(Code.NOT_FOUND, f"model {request.model_id!r:.40} is not the current one")
        contents = download.chunks_for(request.held_model_id)
        place = self._downloads.large if len(contents) > 1 else contextlib.nullcontext()
        async with Transfer(context) as transfer, self._downloads.only_one_for(site), place:
            for content in contents:
                # Counted first: the site's report may close the step before the write returns.
                self._coordinator.transferred(bytes_down=len(content))
                await transfer.write(content)
                transfer.pace.moved(len(content))

    async def _submit(self, _: AsyncIterator[bytes], context: Context) -> None:
        site, _instance = await self._authorize(context)
        coordinator, upload, no_room = self._coordinator, None, False
        async with Transfer(context) as transfer, self._uploads.only_one_for(site):
            first = await self._read(site, transfer)
            sent = messages.read_report(first.fields.report)
            report = screen(sent)
            if report.has_tensors and coordinator.machine.verdict(site, report.order) is Verdict.COUNTED:
                try:
                    upload = await self._receive(site, report, first, transfer)
                except (TensorError, ProtocolError) as error:
                    report = screen(Report(report.order, Outcome.REFUSED, message=str(error)))
                except TimeoutError:
                    raise
                except OSError as error:
                    no_room = self._note_storage_error(site, error)
        if no_room:
            # The site sends it again as soon as this call ends.
            await asyncio.sleep(room.RETRY_SECONDS)
            await context.abort(Code.RESOURCE_EXHAUSTED, "the aggregator's disk is full")
        await self._authorize(context)
        verdict = coordinator.accept(site, report, upload)
        # The staging buffer should come free when the update is folded, not when this call ends.
        del upload
        refusal = report.message if report.outcome is not sent.outcome else ""
        await context.write(messages.write_receipt(messages.Receipt(verdict, coordinator.id, refusal)))

    def _note_storage_error(self, site: str, error: OSError) -> bool:
        """Whether the disk is only full."""
        if is_full := is_disk_full(error):
            self._coordinator.room.lacking_for(site, error)
        else:
            self._coordinator.fail_on_storage(error)
        return is_full

    async def _receive(
        self, site: str, report: Report, first: chunks.Chunk, transfer: Transfer
    ) -> tuple[Layout, list[StoredTensor]]:
        keeper = self._coordinator.keeper
        expected = keeper.layout
        if expected and report.order.kind is Kind.SUBMIT:
            expected = expected.without_optimizer_state()
        unpacker = chunks.Unpacker(
            keeper.upload_codec,
            lambda name: trained_key(name, report.order.round),
            expected,
            self._staging.allocate,
            bases=keeper.db.get,
            max_bytes=_MEMORY_BYTES,
            watch_values=True,
        )
        await self._feed(unpacker, first)
        if not unpacker.complete:
            async with self._uploads.large:
                await transfer.write(pb.Receipt(verdict=pb.Receipt.PROCEED))
                while not unpacker.complete:
                    if self._coordinator.machine.verdict(site, report.order) is not Verdict.COUNTED:
                        raise ProtocolError("the upload is no longer wanted")
                    await self._feed(unpacker, await self._read(site, transfer))
        layout, tensors = unpacker.result()
        for tensor in tensors:
            if tensor.info.name in unpacker.non_finite and not keeper.is_sound(
                tensor, report.order.model_round
            ):
                advice = (
                    "try a lower learning rate" if report.order.round else "only a buffer may hold infinities"
                )
                raise TensorError(f"tensor {tensor.info.name!r} holds NaN or infinity; {advice}")
        return layout, tensors

    async def _feed(self, unpacker: chunks.Unpacker, chunk: chunks.Chunk) -> None:
        if not self._coordinator.keeper.upload_codec.is_lossy:
            unpacker.feed(chunk)
            return
        await asyncio.get_running_loop().run_in_executor(self._decoders, unpacker.feed, chunk)

    async def _read(self, site: str, transfer: Transfer) -> chunks.Chunk:
        context, pace = transfer.context, transfer.pace
        async with pace.waiting():
            content = await context.read()
        if not isinstance(content, bytes):
            # A cut connection looks the same, so it does not cost the site an attempt.
            await context.abort(Code.DATA_LOSS, "the upload ended early, so it was not counted")
        pace.moved(len(content))
        self._coordinator.roster.heard_from(site)
        self._coordinator.transferred(bytes_up=len(content))
        return chunks.parse(content)
