"""The Submit call: reports, and the tensors that come with them."""

import asyncio
from collections.abc import AsyncIterator

from fedkeel.aggregator.driver import Driver
from fedkeel.aggregator.receiving import Receiver
from fedkeel.aggregator.rpc.calls import Code, Context, Gate, Transfer
from fedkeel.aggregator.rpc.transfer_limits import TransferLimits
from fedkeel.aggregator.storage_wait import RETRY_SECONDS, StorageWait
from fedkeel.protocol.screening import screen
from fedkeel.protocol.tasks import Outcome, Report, Verdict
from fedkeel.storage.folder import is_disk_full
from fedkeel.tensors.dtypes import TensorError
from fedkeel.tensors.staging import Staging
from fedkeel.tensors.stored import StoredBundle
from fedkeel.transport import chunks, messages
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport.messages import ProtocolError


class Uploads:
    """Takes reports from sites.

    A report counts only once its whole upload has arrived and has been checked.
    """

    def __init__(
        self, gate: Gate, driver: Driver, receiver: Receiver, staging: Staging, storage_wait: StorageWait
    ) -> None:
        self._gate = gate
        self._driver = driver
        self._receiver = receiver
        self._staging = staging
        self._storage_wait = storage_wait
        self._limits = TransferLimits()

    async def submit(self, _: AsyncIterator[bytes], context: Context) -> None:
        site, _instance = await self._gate.authorize(context)
        is_first = True
        while await self._take_report(site, context, is_first):
            is_first = False

    async def _take_report(self, site: str, context: Context, is_first: bool) -> bool:
        """Return whether the call can carry another report."""
        upload = None
        has_no_room = False
        async with Transfer(context) as transfer, self._limits.only_one_for(site):
            first = await (self._read(site, transfer) if is_first else self._await_next_report(site, context))
            if first is None:
                return False
            sent = messages.read_report(first.fields.report)
            report = screen(sent)
            stays_open = first.fields.keep_open
            if report.has_tensors and self._is_wanted(site, report):
                try:
                    upload = await self._receive(site, report, first, transfer)
                except (TensorError, ProtocolError) as error:
                    report = screen(Report(report.order, Outcome.REFUSED, message=str(error)))
                    # The call has to end, because more chunks of this upload may be on their way.
                    stays_open = False
                except TimeoutError:
                    # This is an OSError too, but Transfer answers it.
                    raise
                except OSError as error:
                    has_no_room = self._note_storage_error(site, error)
                    stays_open = False
        if has_no_room:
            # The pause is here because the site sends the upload again as soon as this call ends.
            await asyncio.sleep(RETRY_SECONDS)
            await context.abort(Code.RESOURCE_EXHAUSTED, "the aggregator's disk is full")
        await self._gate.authorize(context, is_under_way=True)
        verdict = self._driver.accept(site, report, upload)
        # The staging buffer should come free when the upload has been reduced, and not only when this call
        # ends.
        del upload
        refusal = report.message if report.outcome is not sent.outcome else ""
        await context.write(
            messages.write_receipt(messages.Receipt(verdict, self._driver.id, refusal, stays_open))
        )
        return stays_open

    def _is_wanted(self, site: str, report: Report) -> bool:
        return self._driver.machine.verdict(site, report) is Verdict.COUNTED

    def _note_storage_error(self, site: str, error: OSError) -> bool:
        """Return whether the disk is only full. Any other error fails the run."""
        if not is_disk_full(error):
            self._driver.fail(error)
            return False
        self._staging.sweep(everything=True)
        self._storage_wait.begin_for_upload(site, error)
        return True

    async def _receive(
        self, site: str, report: Report, first: chunks.Chunk, transfer: Transfer
    ) -> StoredBundle:
        receiver = self._receiver
        unpacker = receiver.unpacker_for(report.order)
        await receiver.feed(unpacker, first)
        if not unpacker.complete:
            expected = receiver.expected_layout(report.order)
            is_small = expected is not None and expected.nbytes <= chunks.CHUNK_BYTES
            async with self._limits.small if is_small else self._limits.large:
                await transfer.write(pb.Receipt(verdict=pb.Receipt.PROCEED))
                while not unpacker.complete:
                    if not self._is_wanted(site, report):
                        raise ProtocolError("the upload is no longer wanted")
                    await receiver.feed(unpacker, await self._read(site, transfer))
        return receiver.checked_result(unpacker, report.order)

    async def _await_next_report(self, site: str, context: Context) -> chunks.Chunk | None:
        """Wait for as long as the site's next task takes. Return None if the site ends the call."""
        content = await context.read()
        if not isinstance(content, bytes):
            return None
        await self._gate.authorize(context)
        return self._parse(site, content)

    async def _read(self, site: str, transfer: Transfer) -> chunks.Chunk:
        async with transfer.pace.waiting():
            content = await transfer.context.read()
        if not isinstance(content, bytes):
            # A cut connection looks the same, so this does not cost the site an attempt.
            await transfer.context.abort(Code.DATA_LOSS, "the upload ended early, so it was not counted")
        transfer.pace.moved(len(content))
        return self._parse(site, content)

    def _parse(self, site: str, content: bytes) -> chunks.Chunk:
        self._gate.roster.heard_from(site)
        self._driver.transferred(bytes_up=len(content))
        return chunks.parse(content)
