"""A site's downloads and uploads, each over a call that the client has opened."""

import asyncio
import contextlib
import itertools
import logging
import uuid
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import Any

import grpc

from fedkeel.protocol.tasks import Report
from fedkeel.transport import chunks, messages
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport.budget import Budget
from fedkeel.transport.channels import CallFailed
from fedkeel.transport.content import Content
from fedkeel.transport.incoming import Incoming
from fedkeel.transport.progress import PROGRESS_SECONDS, how_far
from fedkeel.transport.sending import Sender
from fedkeel.transport.unpacker import Unpacker
from fedkeel.transport.windows import Credits, Window

log = logging.getLogger(__name__)

_SLOW_UNASKED_BYTES = 2**16
"""On a slow link, a larger upload gains more from differences than it loses by waiting for credit."""

# The sites of one process share its memory, and so its budgets.
_RECEIVING = Budget.for_receiving()
_SENDING = Budget.for_sending()


@dataclass
class Wanted:
    """A download. Asking for it again after a failed call goes on from the last chunk that arrived."""

    model_id: str
    new_unpacker: Callable[[], Unpacker]
    held_model_id: str = ""
    held: Content | None = None
    """The model that `held_model_id` names. The download may overwrite it as it goes."""
    incoming: Incoming | None = None

    def begin(self, start: pb.Start) -> Incoming:
        self.incoming = Incoming(self.new_unpacker(), start, self.held)
        return self.incoming


@dataclass
class Outgoing:
    """An upload. Submitting it again after a failed call goes on from the last chunk that arrived."""

    parcel: chunks.Parcel
    base: Content | None = None
    """The task's input, if the site still holds it."""
    transfer_id: str = field(default_factory=lambda: uuid.uuid4().hex)
    calls: int = 0


class SiteTransfers:
    """Moves one site's tensors, and remembers what it has learnt about the link.

    `on_heard` is called whenever a message has come from the aggregator.
    """

    def __init__(self, site: str, on_heard: Callable[[], None]) -> None:
        self._site = site
        self._on_heard = on_heard
        self._window = Window(site)
        self.has_slow_link = False
        """Whether the aggregator has ever found this site's link slow, in either direction."""

    async def fetch(self, call: Any, wanted: Wanted) -> Unpacker:
        """Carry out a Fetch call."""
        incoming = wanted.incoming
        request = pb.DownloadRequest(model_id=wanted.model_id, held_model_id=wanted.held_model_id)
        if incoming:
            request.transfer_id = incoming.transfer_id
        progress = _ProgressLog(self._site, "download")
        with self._window.call(_RECEIVING) as credits:
            request.credit.CopyFrom(credits.give(incoming.offset if incoming else 0))
            await _write(call, [request.SerializeToString()])
            first = await self._read_chunk(call, credits)
            if incoming and incoming.can_resume(first.fields.start.transfer_id):
                progress.resumed(incoming.offset, incoming.total_bytes)
            else:
                incoming = wanted.begin(first.fields.start)
                incoming.feed(first)
            while not incoming.unpacker.complete:
                if credits.is_due:
                    more = pb.DownloadRequest(credit=credits.give(incoming.offset))
                    await _write(call, [more.SerializeToString()])
                    progress.moved(incoming.offset, incoming.total_bytes)
                incoming.feed(await incoming.unfolded(await self._read_chunk(call, credits)))
        return incoming.unpacker

    async def download(self, call: Any, wanted: Wanted) -> Unpacker:
        """Carry out a Download call, which is all that an aggregator of the first release has."""
        incoming = wanted.begin(pb.Start())
        async for content in call:
            incoming.feed(chunks.parse(content))
        return incoming.unpacker

    async def submit(
        self, call: Any, report: Report, outgoing: Outgoing, max_unasked_bytes: int | None
    ) -> messages.Receipt:
        """Send a report's first chunk, and the rest only if the aggregator answers PROCEED."""
        parcel = outgoing.parcel
        outgoing.calls += 1
        # After a failed call even a small upload is paced, because it may not fit into one connection's life.
        if outgoing.calls > 1:
            max_unasked_bytes = 0
        elif self.has_slow_link:
            max_unasked_bytes = min(max_unasked_bytes or _SLOW_UNASKED_BYTES, _SLOW_UNASKED_BYTES)
        start = None
        if not parcel.fits_one_chunk(max_unasked_bytes):
            start = pb.Start(transfer_id=outgoing.transfer_id, data_bytes=parcel.content.nbytes)
        contents = parcel.chunks(report, keep_open=True, max_first_bytes=max_unasked_bytes, start=start)
        await _write(call, itertools.islice(contents, 1))
        receipt = await self._read_receipt(call)
        if receipt.HasField("credit"):
            receipt = await self._send_paced(call, outgoing, receipt)
        elif receipt.verdict == pb.Receipt.PROCEED:
            await _write(call, contents)
            receipt = await self._read_receipt(call)
        return messages.read_receipt(receipt)

    async def _send_paced(self, call: Any, outgoing: Outgoing, receipt: pb.Receipt) -> pb.Receipt:
        """Send the data as the aggregator's credits allow. Return the first receipt that is not a credit."""
        parcel = outgoing.parcel
        total_bytes = parcel.content.nbytes
        progress = _ProgressLog(self._site, "upload")
        base = outgoing.base if receipt.credit.holds_base else None
        with _SENDING.share() as share:
            sender = Sender(parcel.content, base, receipt.credit, share)
            is_open = True
            if sender.offset:
                progress.resumed(sender.offset, total_bytes)
            else:
                is_open = await _write(call, map(sender.counted, parcel.openings[1:]))
            while receipt.verdict == pb.Receipt.PROCEED:
                sender.credit = receipt.credit
                self.has_slow_link |= receipt.credit.is_link_slow
                progress.moved(receipt.credit.offset, total_bytes)
                is_open = is_open and await sender.send(lambda chunk: _write(call, [chunk]))
                receipt = await self._read_receipt(call)
        return receipt

    async def _read_chunk(self, call: Any, credits: Credits) -> chunks.Chunk:
        content = await call.read()
        if not isinstance(content, bytes):
            raise CallFailed("the aggregator ended a download early")
        self._on_heard()
        credits.note_arrival(len(content))
        chunk = chunks.parse(content)
        self.has_slow_link |= chunk.fields.is_link_slow
        return chunk

    async def _read_receipt(self, call: Any) -> pb.Receipt:
        receipt = await call.read()
        if not isinstance(receipt, pb.Receipt):
            raise CallFailed("the aggregator ended an upload without a receipt")
        self._on_heard()
        return receipt


async def _write(call: Any, contents: Iterable[bytes]) -> bool:
    """Return False if the aggregator has ended the call. Reading from it then raises the reason."""
    with contextlib.suppress(asyncio.InvalidStateError, grpc.aio.AioRpcError):
        for content in contents:
            await call.write(content)
        return True
    return False


class _ProgressLog:
    """Logs how far a long transfer is."""

    def __init__(self, site: str, what: str) -> None:
        self._site = site
        self._what = what
        self._clock = asyncio.get_running_loop().time
        self._logged_at = self._clock()

    def resumed(self, done_bytes: int, total_bytes: int) -> None:
        self._log(f"Resuming the {self._what} at {how_far(done_bytes, total_bytes)}")

    def moved(self, done_bytes: int, total_bytes: int) -> None:
        if self._clock() - self._logged_at >= PROGRESS_SECONDS:
            self._log(f"The {self._what} is at {how_far(done_bytes, total_bytes)}")

    def _log(self, text: str) -> None:
        self._logged_at = self._clock()
        log.info("%s: %s", self._site, text, extra={"site": self._site})
