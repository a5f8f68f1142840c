"""The Submit call: reports, and the tensors that come with them."""

import asyncio
import os
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor

from fedkeel.aggregator import storage_wait
from fedkeel.aggregator.coordinator import Coordinator
from fedkeel.aggregator.rpc.calls import Code, Context, Transfer, authorize
from fedkeel.aggregator.rpc.transfer_limits import Lanes
from fedkeel.protocol.screening import screen
from fedkeel.protocol.tasks import Kind, Outcome, Report, Verdict
from fedkeel.storage.folder import is_disk_full
from fedkeel.tensors.dtypes import TensorError
from fedkeel.tensors.key import trained_key
from fedkeel.tensors.layout import Layout
from fedkeel.tensors.staging import Staging
from fedkeel.tensors.stored import Region, stored_tensors
from fedkeel.transport import chunks, messages
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport.messages import ProtocolError
from fedkeel.transport.unpacker import Unpacker

_CONCURRENT_DECODINGS = 2
"""One small chunk of lossy deltas may unfold to a whole model."""
_MEMORY_BYTES = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
"""Model 0 has no size to be held to, and a larger one than this could only fill the scratch folder."""


class Uploads:
    def __init__(self, coordinator: Coordinator, staging: Staging) -> None:
        self._coordinator = coordinator
        self._staging = staging
        self._lanes = Lanes()
        self._decoders = ThreadPoolExecutor(_CONCURRENT_DECODINGS, "decoder")

    async def submit(self, _: AsyncIterator[bytes], context: Context) -> None:
        site, _instance = await authorize(context, self._coordinator)
        is_first = True
        while await self._take_report(site, context, is_first):
            is_first = False

    async def _take_report(self, site: str, context: Context, is_first: bool) -> bool:
        """Whether the call can carry another."""
        coordinator, upload, no_room = self._coordinator, None, False
        async with Transfer(context) as transfer, self._lanes.only_one_for(site):
            if is_first:
                first = await self._read(site, transfer)
            # Between reports there is no pace to keep.
            elif isinstance(content := await context.read(), bytes):
                await authorize(context, self._coordinator)
                first = self._heard(site, content)
                del content
            else:
                return False
            sent, stays_open = messages.read_report(first.fields.report), first.fields.keep_open
            report = screen(sent)
            if report.has_tensors and coordinator.machine.verdict(site, report.order) is Verdict.COUNTED:
                try:
                    upload = await self._receive(site, report, first, transfer)
                except (TensorError, ProtocolError) as error:
                    report = screen(Report(report.order, Outcome.REFUSED, message=str(error)))
                    # More of its chunks may be on their way.
                    stays_open = False
                except TimeoutError:
                    raise
                except OSError as error:
                    no_room, stays_open = self._note_storage_error(site, error), False
        if no_room:
            # The site sends it again as soon as this call ends.
            await asyncio.sleep(storage_wait.RETRY_SECONDS)
            await context.abort(Code.RESOURCE_EXHAUSTED, "the aggregator's disk is full")
        await authorize(context, self._coordinator, is_under_way=True)
        verdict = coordinator.accept(site, report, upload)
        # The staging buffer should come free when the update is folded, not when this call ends.
        del upload
        refusal = report.message if report.outcome is not sent.outcome else ""
        receipt = messages.Receipt(verdict, coordinator.id, refusal, stays_open)
        await context.write(messages.write_receipt(receipt))
        return stays_open

    def _note_storage_error(self, site: str, error: OSError) -> bool:
        """Whether the disk is only full."""
        if is_full := is_disk_full(error):
            self._staging.sweep(everything=True)
            self._coordinator.room.lacking_for(site, error)
        else:
            self._coordinator.fail_on_storage(error)
        return is_full

    async def _receive(
        self, site: str, report: Report, first: chunks.Chunk, transfer: Transfer
    ) -> tuple[Layout, Region]:
        keeper = self._coordinator.keeper
        expected = keeper.layout
        if expected and report.order.kind is Kind.SUBMIT:
            expected = expected.without_optimizer_state()
        unpacker = Unpacker(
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
            is_small = expected is not None and expected.nbytes <= chunks.CHUNK_BYTES
            async with self._lanes.small if is_small else self._lanes.large:
                await transfer.write(pb.Receipt(verdict=pb.Receipt.PROCEED))
                while not unpacker.complete:
                    if self._coordinator.machine.verdict(site, report.order) is not Verdict.COUNTED:
                        raise ProtocolError("the upload is no longer wanted")
                    await self._feed(unpacker, await self._read(site, transfer))
        (layout, region), suspects = unpacker.result(), unpacker.non_finite
        for tensor in stored_tensors(layout, region) if suspects else ():
            if tensor.info.name in suspects and not keeper.is_sound(tensor, report.order.model_round):
                advice = (
                    "try a lower learning rate" if report.order.round else "only a buffer may hold infinities"
                )
                raise TensorError(f"tensor {tensor.info.name!r} holds NaN or infinity; {advice}")
        return layout, region

    async def _feed(self, unpacker: Unpacker, chunk: chunks.Chunk) -> None:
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
        return self._heard(site, content)

    def _heard(self, site: str, content: bytes) -> chunks.Chunk:
        self._coordinator.roster.heard_from(site)
        self._coordinator.transferred(bytes_up=len(content))
        return chunks.parse(content)
