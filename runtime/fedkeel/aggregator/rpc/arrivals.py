"""Receives the tensors that come with a report, and keeps a broken upload until its site goes on with it."""

import asyncio

from fedkeel.aggregator.downloads import Downloads
from fedkeel.aggregator.driver import Driver
from fedkeel.aggregator.links import Direction, Links
from fedkeel.aggregator.receiving import Receiver
from fedkeel.aggregator.roster import Roster
from fedkeel.aggregator.rpc.calls import Code, Transfer
from fedkeel.protocol.tasks import Report, Verdict
from fedkeel.tensors.dtypes import TensorError
from fedkeel.tensors.stored import StoredBundle
from fedkeel.transport import chunks
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport.budget import Budget
from fedkeel.transport.incoming import Garbled, Incoming
from fedkeel.transport.messages import ProtocolError
from fedkeel.transport.windows import Window

_UNPACED_LARGE_UPLOADS = 4
_UNPACED_SMALL_UPLOADS = 32
"""A site of the first release takes no credits, so only a limit on such uploads bounds what gRPC buffers."""


class Arrivals:
    """Takes uploads chunk by chunk. Nothing here counts one."""

    def __init__(
        self, roster: Roster, driver: Driver, receiver: Receiver, downloads: Downloads, links: Links
    ) -> None:
        self._roster = roster
        self._driver = driver
        self._receiver = receiver
        self._downloads = downloads
        self._links = links
        self._budget = Budget.for_receiving()
        self._windows: dict[str, Window] = {}
        self._unpaced_large = asyncio.Semaphore(_UNPACED_LARGE_UPLOADS)
        self._unpaced_small = asyncio.Semaphore(_UNPACED_SMALL_UPLOADS)
        self._unfinished: dict[str, tuple[Report, Incoming]] = {}
        """By site, the upload that is not whole yet. It stays here if its call breaks."""
        self._garbled: dict[str, str] = {}
        """By site, the id of the last upload that was garbled. It gets one more try, without differences."""
        driver.on_phase_closed(self.drop_unfinished)

    def is_wanted(self, site: str, report: Report) -> bool:
        return self._driver.machine.verdict(site, report) is Verdict.COUNTED

    def drop_unfinished(self, *, even_if_wanted: bool = False) -> None:
        """Let go of the unfinished uploads whose tasks have ended. A call that is running keeps its own."""
        for site, (report, _) in list(self._unfinished.items()):
            if even_if_wanted or not self.is_wanted(site, report):
                del self._unfinished[site]

    async def receive(
        self, site: str, report: Report, first: chunks.Chunk, transfer: Transfer
    ) -> StoredBundle:
        """Return the whole upload, checked. Raise TensorError or ProtocolError if it is to be refused."""
        start = first.fields.start
        try:
            incoming = self._resumed(site, report, start) or await self._begin(site, report, first)
            if not incoming.unpacker.complete:
                receive_rest = self._receive_paced if start.transfer_id else self._receive_unpaced
                await receive_rest(site, report, incoming, transfer)
            unpacker = incoming.checked()
        except Garbled as error:
            self._unfinished.pop(site, None)
            if self._garbled.get(site) == start.transfer_id:
                raise TensorError(f"the upload was garbled twice: {error}; check the site's memory") from None
            self._garbled[site] = start.transfer_id
            await transfer.context.abort(Code.DATA_LOSS, f"the upload has to start again, because {error}")
        self._unfinished.pop(site, None)
        return self._receiver.checked_result(unpacker, report.order)

    async def read(self, site: str, transfer: Transfer) -> bytes:
        async with transfer.pace.waiting():
            content = await transfer.context.read()
        if not isinstance(content, bytes):
            # A cut connection looks the same, so this does not cost the site an attempt.
            await transfer.context.abort(Code.DATA_LOSS, "the upload ended early, so it was not counted")
        self.count(site, content)
        return content

    def count(self, site: str, content: bytes) -> None:
        self._roster.heard_from(site)
        self._driver.transferred(bytes_up=len(content))

    def _resumed(self, site: str, report: Report, start: pb.Start) -> Incoming | None:
        if site not in self._unfinished:
            return None
        earlier, incoming = self._unfinished.pop(site)
        return incoming if earlier.order == report.order and incoming.can_resume(start.transfer_id) else None

    async def _begin(self, site: str, report: Report, first: chunks.Chunk) -> Incoming:
        start = first.fields.start
        base = None
        if start.transfer_id and self._garbled.get(site) != start.transfer_id:
            base = self._downloads.content_of(report.order.input)
        incoming = Incoming(self._receiver.unpacker_for(report.order), start, base)
        await self._receiver.feed(incoming, first)
        return incoming

    async def _receive_paced(self, site: str, report: Report, incoming: Incoming, transfer: Transfer) -> None:
        self._unfinished[site] = (report, incoming)
        window = self._windows.setdefault(site, Window(site))
        with (
            window.call(self._budget) as credits,
            self._links.transfer(site, Direction.UP, incoming.total_bytes) as meter,
        ):
            while not incoming.unpacker.complete:
                if credits.is_due:
                    credit = credits.give(incoming.offset)
                    meter.moved(credit.offset, credit.received_bytes)
                    credit.holds_base = incoming.base is not None
                    credit.is_link_slow = self._links.is_slow(site, Direction.UP)
                    await transfer.write(pb.Receipt(verdict=pb.Receipt.PROCEED, credit=credit))
                credits.note_arrival(await self._take_chunk(site, report, incoming, transfer))

    async def _receive_unpaced(
        self, site: str, report: Report, incoming: Incoming, transfer: Transfer
    ) -> None:
        expected = self._receiver.expected_layout(report.order)
        is_small = expected is not None and expected.nbytes <= chunks.CHUNK_BYTES
        async with self._unpaced_small if is_small else self._unpaced_large:
            await transfer.write(pb.Receipt(verdict=pb.Receipt.PROCEED))
            while not incoming.unpacker.complete:
                await self._take_chunk(site, report, incoming, transfer)

    async def _take_chunk(self, site: str, report: Report, incoming: Incoming, transfer: Transfer) -> int:
        """Take the next chunk, and return its size on the wire."""
        if not self.is_wanted(site, report):
            raise ProtocolError("the upload is no longer wanted")
        content = await self.read(site, transfer)
        offset = incoming.offset
        await self._receiver.feed(incoming, await incoming.unfolded(chunks.parse(content)))
        transfer.pace.moved(max(len(content), incoming.offset - offset))
        return len(content)
