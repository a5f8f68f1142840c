"""The calls by which a site gets the model or the question that its task starts from."""

from collections.abc import AsyncIterator

from fedkeel.aggregator.downloads import Download, Downloads
from fedkeel.aggregator.driver import Driver
from fedkeel.aggregator.links import Direction, Links, Meter
from fedkeel.aggregator.rpc.calls import Code, Context, Gate, Transfer
from fedkeel.aggregator.rpc.transfer_limits import OnePerSite
from fedkeel.tensors.layout import aligned
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport.budget import Budget
from fedkeel.transport.chunks import CHUNK_BYTES
from fedkeel.transport.framing import frame
from fedkeel.transport.sending import Sender


class DownloadCalls:
    """Sends the current download to whichever site asks for it."""

    def __init__(self, gate: Gate, driver: Driver, downloads: Downloads, links: Links) -> None:
        self._gate = gate
        self._driver = driver
        self._downloads = downloads
        self._links = links
        self._one_per_site = OnePerSite()
        self._budget = Budget.for_sending()

    async def fetch(self, _: AsyncIterator[pb.DownloadRequest], context: Context) -> None:
        """Serve a paced download, which may go on from where an earlier call broke off."""
        site, _instance = await self._gate.authorize(context)
        async with Transfer(context) as transfer, self._one_per_site.transfer(site):
            request = await self._read(transfer)
            download = await self._current(request, context)
            parcel = download.parcel_for(request.held_model_id)
            start = download.start_of(parcel)
            if request.transfer_id != start.transfer_id:
                request.credit.offset = 0
            # A lossy codec's deltas do not lie where the held model's bytes do, so they have no base.
            base = self._downloads.content_before(request.held_model_id) if parcel is download.whole else None
            with self._budget.share() as share:
                sender = Sender(parcel.content, base, request.credit, share)
                first, *others = [b""] if sender.offset else parcel.openings
                for opening in (pb.Chunk(start=start).SerializeToString() + first, *others):
                    await self._write(transfer, sender.counted(opening))
                with self._links.transfer(site, Direction.DOWN, start.data_bytes) as meter:
                    await self._send(site, transfer, sender, meter)

    async def download(self, request: pb.DownloadRequest, context: Context) -> None:
        """Serve a site of the first release, which gives no credits. TCP alone paces it."""
        site, _ = await self._gate.authorize(context)
        parcel = (await self._current(request, context)).parcel_for(request.held_model_id)
        async with Transfer(context) as transfer, self._one_per_site.transfer(site):
            for opening in parcel.openings:
                await self._write(transfer, opening)
            with self._budget.share() as share:
                offset = 0
                while offset < parcel.content.nbytes:
                    nbytes = aligned(share.resize(CHUNK_BYTES))
                    await self._write(transfer, frame(parcel.content.pieces(offset, nbytes)))
                    transfer.pace.moved(nbytes)
                    offset += nbytes

    async def _current(self, request: pb.DownloadRequest, context: Context) -> Download:
        download = self._downloads.current
        if download is None or download.reference.id != request.model_id:
            await context.abort(Code.NOT_FOUND, f"model {request.model_id!r:.40} is not the current one")
        return download

    async def _send(self, site: str, transfer: Transfer, sender: Sender, meter: Meter) -> None:
        """Send the data. The site ends the call when it has all of it, and until then shows its progress."""
        written_offset = sender.offset

        async def write(chunk: bytes) -> bool:
            nonlocal written_offset
            await self._write(transfer, chunk)
            transfer.pace.moved(sender.offset - written_offset)
            written_offset = sender.offset
            return True

        while True:
            meter.moved(*sender.confirmed())
            sender.credit.is_link_slow = self._links.is_slow(site, Direction.DOWN)
            await sender.send(write)
            sender.credit = (await self._read(transfer)).credit
            self._gate.roster.heard_from(site)

    async def _read(self, transfer: Transfer) -> pb.DownloadRequest:
        async with transfer.pace.waiting():
            request = await transfer.context.read()
        if not isinstance(request, pb.DownloadRequest):
            await transfer.context.abort(Code.CANCELLED, "the site has ended the download")
        return request

    async def _write(self, transfer: Transfer, content: bytes) -> None:
        # Count the bytes before writing them. The site's report may close the phase even before the write has
        # returned.
        self._driver.transferred(bytes_down=len(content))
        await transfer.write(content)
