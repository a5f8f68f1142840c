"""A site's calls to the aggregator."""

import asyncio
import contextlib
import itertools
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any

import grpc

from fedkeel.pki.credentials import Credentials
from fedkeel.process import first_finished
from fedkeel.protocol.tasks import Report
from fedkeel.transport import chunks, messages
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport.channels import CallFailed, Uncertified, open_channel, translated_errors
from fedkeel.transport.proxies import Proxy
from fedkeel.transport.unpacker import Unpacker

SERVICE = f"/{messages.AGGREGATOR_SERVICE}"


class _Line:
    """One connection, and so one certificate."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self.channel = channel
        self.join: Any = channel.unary_stream(f"{SERVICE}/Join", pb.JoinRequest.SerializeToString)
        self.download: Any = channel.unary_stream(f"{SERVICE}/Download", pb.DownloadRequest.SerializeToString)
        self.submit: Any = channel.stream_stream(f"{SERVICE}/Submit", None, pb.Receipt.FromString)
        self.beat: Any = channel.unary_unary(
            f"{SERVICE}/Beat", pb.BeatRequest.SerializeToString, pb.BeatReply.FromString
        )
        self.open_submit: Any = None
        """A call costs as much as half a megabyte, so one serves report after report."""
        self.calls = 0
        self.is_replaced = asyncio.Event()


class SiteClient:
    def __init__(
        self,
        address: str,
        credentials: Credentials,
        site: str,
        proxy: Proxy | None = None,
        is_building: Callable[[], bool] = lambda: False,
    ) -> None:
        self._is_building = is_building
        self._open: Callable[[Credentials], _Line] = lambda keys: _Line(open_channel(address, keys, proxy))
        self._lines = [self._open(credentials)]
        self._metadata = ((messages.SITE_HEADER, site), (messages.INSTANCE_HEADER, uuid.uuid4().hex))
        self._max_unasked_bytes: int | None = None
        self.is_uncertified = asyncio.Event()
        """Set when the aggregator asks for a work certificate."""

    async def use(self, credentials: Credentials) -> None:
        """Make new calls with these. Calls under way go on, so a transfer may outlast its certificate."""
        self._lines[-1].is_replaced.set()
        unused = [line for line in self._lines if not line.calls]
        self._lines = [*(line for line in self._lines if line.calls), self._open(credentials)]
        self.is_uncertified.clear()
        for line in unused:
            await line.channel.close(None)

    async def close(self) -> None:
        for line in self._lines:
            await line.channel.close(None)

    async def wait_until_connected(self, timeout_seconds: float) -> None:
        with contextlib.suppress(TimeoutError), self._line() as line:
            async with asyncio.timeout(timeout_seconds):
                waits: list[Awaitable[object]] = [line.channel.channel_ready(), line.is_replaced.wait()]
                await first_finished(*waits)

    async def join(self) -> AsyncIterator[messages.Directive]:
        beating = asyncio.create_task(self._keep_beating())
        try:
            with self._line() as line:
                async for content in line.join(messages.join_request(), metadata=self._metadata):
                    if isinstance(directive := messages.read_directive(content), messages.Welcome):
                        self._max_unasked_bytes = directive.max_unasked_bytes
                    yield directive
        finally:
            beating.cancel()

    @contextlib.contextmanager
    def _line(self) -> Iterator[_Line]:
        line = self._lines[-1]
        line.calls += 1
        try:
            with translated_errors():
                yield line
        except Uncertified:
            if line is self._lines[-1]:
                self.is_uncertified.set()
            raise
        finally:
            line.calls -= 1

    async def _keep_beating(self) -> None:
        """No answer is waited for: it may queue behind a download."""
        with contextlib.suppress(grpc.aio.UsageError):
            await asyncio.sleep(messages.BEAT_SECONDS)
            while True:
                call = self._lines[-1].beat(
                    pb.BeatRequest(is_building=self._is_building()), metadata=self._metadata
                )
                try:
                    await asyncio.sleep(messages.BEAT_SECONDS)
                finally:
                    call.cancel()

    async def download(self, model_id: str, unpacker: Unpacker, held_model_id: str = "") -> None:
        request = pb.DownloadRequest(model_id=model_id, held_model_id=held_model_id)
        with self._line() as line:
            call = line.download(request, metadata=self._metadata)
            try:
                async for content in call:
                    unpacker.feed(chunks.parse(content))
            finally:
                call.cancel()

    async def submit(self, report: Report, tensors: chunks.Parcel | None = None) -> messages.Receipt:
        parcel = tensors or chunks.Parcel()
        contents = parcel.chunks(report, keep_open=True, max_first_bytes=self._max_unasked_bytes)
        with self._line() as line:
            call, line.open_submit = line.open_submit, None
            if call is None or call.done():
                call = line.submit(metadata=self._metadata)
            try:
                receipt = await _converse(call, contents)
                if receipt.stays_open and line.open_submit is None:
                    line.open_submit = call
                return receipt
            except grpc.aio.AioRpcError as error:
                if error.code() is not grpc.StatusCode.INTERNAL:
                    raise
                await self._raise_if_refused(line)
                raise CallFailed(f"an upload was cut short ({error.details()})") from None
            finally:
                if call is not line.open_submit:
                    call.cancel()

    async def _raise_if_refused(self, line: _Line) -> None:
        """If a call ends during a write, grpc.aio puts INTERNAL in place of the reason that was given.

        A beat gets the same checks of its caller as an upload.
        """
        try:
            await line.beat(pb.BeatRequest(), metadata=self._metadata, timeout=messages.BEAT_SECONDS)
        except grpc.aio.AioRpcError as error:
            if error.code() is not grpc.StatusCode.DEADLINE_EXCEEDED:
                raise


async def _converse(call: Any, contents: Iterator[bytes]) -> messages.Receipt:
    for batch in (itertools.islice(contents, 1), contents):
        # If the aggregator has ended the call, reading raises its status.
        with contextlib.suppress(asyncio.InvalidStateError, grpc.aio.AioRpcError):
            for content in batch:
                await call.write(content)
        receipt = await call.read()
        if not isinstance(receipt, pb.Receipt):
            break
        if receipt.verdict != pb.Receipt.PROCEED:
            return messages.read_receipt(receipt)
    raise CallFailed("the aggregator ended an upload without a receipt")
