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


class _Connection:
    """One connection to the aggregator. A renewed certificate needs a new one."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self.channel = channel
        self.join: Any = channel.unary_stream(f"{SERVICE}/Join", pb.JoinRequest.SerializeToString)
        self.download: Any = channel.unary_stream(f"{SERVICE}/Download", pb.DownloadRequest.SerializeToString)
        self.submit: Any = channel.stream_stream(f"{SERVICE}/Submit", None, pb.Receipt.FromString)
        self.beat: Any = channel.unary_unary(
            f"{SERVICE}/Beat", pb.BeatRequest.SerializeToString, pb.BeatReply.FromString
        )
        self.open_submit: Any = None
        """Opening a gRPC call takes about as long as sending 0.5 MB, so a site keeps one open for its
        reports.
        """
        self.calls = 0
        self.is_replaced = asyncio.Event()


class SiteClient:
    """Makes one site's calls, always over its newest connection."""

    def __init__(
        self,
        address: str,
        credentials: Credentials,
        site: str,
        proxy: Proxy | None = None,
        is_building: Callable[[], bool] = lambda: False,
    ) -> None:
        self._is_building = is_building
        self._open: Callable[[Credentials], _Connection] = lambda keys: _Connection(
            open_channel(address, keys, proxy)
        )
        self._connections = [self._open(credentials)]
        self._metadata = ((messages.SITE_HEADER, site), (messages.INSTANCE_HEADER, uuid.uuid4().hex))
        self._max_unasked_bytes: int | None = None
        self.is_uncertified = asyncio.Event()
        """Set when the aggregator asks for a work certificate."""

    async def use(self, credentials: Credentials) -> None:
        """Make new calls with these. Calls under way go on, so a transfer may outlast its certificate."""
        self._connections[-1].is_replaced.set()
        unused = [connection for connection in self._connections if not connection.calls]
        self._connections = [
            *(connection for connection in self._connections if connection.calls),
            self._open(credentials),
        ]
        self.is_uncertified.clear()
        for connection in unused:
            await connection.channel.close(None)

    async def close(self) -> None:
        for connection in self._connections:
            await connection.channel.close(None)

    async def wait_until_connected(self, timeout_seconds: float) -> None:
        with contextlib.suppress(TimeoutError), self._connection() as connection:
            async with asyncio.timeout(timeout_seconds):
                waits: list[Awaitable[object]] = [
                    connection.channel.channel_ready(),
                    connection.is_replaced.wait(),
                ]
                await first_finished(*waits)

    async def join(self) -> AsyncIterator[messages.Directive]:
        beating = asyncio.create_task(self._keep_beating())
        try:
            with self._connection() as connection:
                async for content in connection.join(messages.join_request(), metadata=self._metadata):
                    directive = messages.read_directive(content)
                    if isinstance(directive, messages.Welcome):
                        self._max_unasked_bytes = directive.max_unasked_bytes
                    yield directive
        finally:
            beating.cancel()

    @contextlib.contextmanager
    def _connection(self) -> Iterator[_Connection]:
        connection = self._connections[-1]
        connection.calls += 1
        try:
            with translated_errors():
                yield connection
        except Uncertified:
            if connection is self._connections[-1]:
                self.is_uncertified.set()
            raise
        finally:
            connection.calls -= 1

    async def _keep_beating(self) -> None:
        """Show that the site is alive. No answer is waited for, because it may queue behind a download."""
        with contextlib.suppress(grpc.aio.UsageError):
            await asyncio.sleep(messages.BEAT_SECONDS)
            while True:
                call = self._connections[-1].beat(
                    pb.BeatRequest(is_building=self._is_building()), metadata=self._metadata
                )
                try:
                    await asyncio.sleep(messages.BEAT_SECONDS)
                finally:
                    call.cancel()

    async def download(self, model_id: str, unpacker: Unpacker, held_model_id: str = "") -> None:
        request = pb.DownloadRequest(model_id=model_id, held_model_id=held_model_id)
        with self._connection() as connection:
            call = connection.download(request, metadata=self._metadata)
            try:
                async for content in call:
                    unpacker.feed(chunks.parse(content))
            finally:
                call.cancel()

    async def submit(self, report: Report, tensors: chunks.Parcel | None = None) -> messages.Receipt:
        parcel = tensors or chunks.Parcel()
        contents = parcel.chunks(report, keep_open=True, max_first_bytes=self._max_unasked_bytes)
        with self._connection() as connection:
            call = connection.open_submit
            connection.open_submit = None
            if call is None or call.done():
                call = connection.submit(metadata=self._metadata)
            try:
                receipt = await _upload(call, contents)
                if receipt.stays_open and connection.open_submit is None:
                    connection.open_submit = call
                return receipt
            except grpc.aio.AioRpcError as error:
                if error.code() is not grpc.StatusCode.INTERNAL:
                    raise
                await self._raise_if_refused(connection)
                raise CallFailed(f"an upload was cut short ({error.details()})") from None
            finally:
                if call is not connection.open_submit:
                    call.cancel()

    async def _raise_if_refused(self, connection: _Connection) -> None:
        """Find out whether an upload was cut short because the aggregator refuses this site.

        If a call ends during a write, grpc.aio reports INTERNAL instead of the aggregator's reason. A beat is
        checked in the same way as an upload, so it fails with that reason.
        """
        try:
            await connection.beat(pb.BeatRequest(), metadata=self._metadata, timeout=messages.BEAT_SECONDS)
        except grpc.aio.AioRpcError as error:
            if error.code() is not grpc.StatusCode.DEADLINE_EXCEEDED:
                raise


async def _upload(call: Any, contents: Iterator[bytes]) -> messages.Receipt:
    """Send the first chunk, and the rest only if the aggregator answers PROCEED."""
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
