"""A site's calls to the aggregator."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from typing import Any, TypeVar

import grpc

from fedkeel.pki.credentials import Credentials
from fedkeel.process import first_finished
from fedkeel.protocol.tasks import Report
from fedkeel.transport import chunks, messages
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport.channels import CallFailed, Incompatible, Uncertified, open_channel, translated_errors
from fedkeel.transport.heartbeat import Heartbeat
from fedkeel.transport.proxies import Proxy
from fedkeel.transport.site_transfers import Outgoing, SiteTransfers, Wanted
from fedkeel.transport.unpacker import Unpacker

SERVICE = f"/{messages.AGGREGATOR_SERVICE}"
T = TypeVar("T")


class _Connection:
    """One connection to the aggregator. A renewed certificate needs a new one."""

    def __init__(self, channel: grpc.aio.Channel) -> None:
        self.channel = channel
        self.join: Any = channel.unary_stream(f"{SERVICE}/Join", pb.JoinRequest.SerializeToString)
        self.download: Any = channel.unary_stream(f"{SERVICE}/Download", pb.DownloadRequest.SerializeToString)
        self.fetch: Any = channel.stream_stream(f"{SERVICE}/Fetch", None, None)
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
        self.has_fallen_silent = False


class SiteClient:
    """Makes one site's calls, always over its newest connection.

    The sites of one process share a `heartbeat`.
    """

    def __init__(
        self,
        address: str,
        credentials: Credentials,
        site: str,
        proxy: Proxy | None = None,
        is_building: Callable[[], bool] = lambda: False,
        heartbeat: Heartbeat | None = None,
        server_name: str | None = None,
    ) -> None:
        self._is_building = is_building
        self._has_said_building = False
        self._heartbeat = heartbeat or Heartbeat()
        self.is_welcomed = False
        self._open: Callable[[Credentials], _Connection] = lambda keys: _Connection(
            open_channel(address, keys, proxy, server_name)
        )
        self._credentials = credentials
        self._connections = [self._open(credentials)]
        self._metadata = ((messages.SITE_HEADER, site), (messages.INSTANCE_HEADER, self._heartbeat.instance))
        self._max_unasked_bytes: int | None = None
        self._takes_pushes = True
        self._transfers = SiteTransfers(site, self._heartbeat.note_heard)
        self.is_uncertified = asyncio.Event()
        """Set when the aggregator asks for a work certificate."""

    @property
    def has_slow_link(self) -> bool:
        return self._transfers.has_slow_link

    async def use(self, credentials: Credentials) -> None:
        """Make new calls with these. Calls under way go on, so a transfer may outlast its certificate."""
        self._credentials = credentials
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
        """Yield the aggregator's directives. Raise CallFailed if the connection breaks or falls silent."""
        request = messages.join_request(takes_pushes=self._takes_pushes)
        unanswered = contextlib.AsyncExitStack()
        await unanswered.enter_async_context(self._heartbeat.join_slots)
        try:
            with self._heartbeat.including(self), self._connection() as connection:
                async for content in connection.join(request, metadata=self._metadata):
                    await unanswered.aclose()
                    self._heartbeat.note_heard()
                    directive = messages.read_directive(content)
                    # If a Join breaks before its first assignment, a pushed model may be more than the link
                    # can carry in one piece. The next Join then asks for none, because a download can resume.
                    self._takes_pushes = not isinstance(directive, messages.Welcome)
                    if isinstance(directive, messages.Welcome):
                        self._max_unasked_bytes = directive.max_unasked_bytes
                        self._heartbeat.is_first_release = not directive.paces_transfers
                        self.is_welcomed = True
                    yield directive
        finally:
            self.is_welcomed = False
            await unanswered.aclose()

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
        except asyncio.CancelledError:
            # Closing a channel cancels its calls, and to grpc.aio's callers that looks like a cancelled task.
            task = asyncio.current_task()
            if connection.has_fallen_silent and task and not task.cancelling():
                raise CallFailed(f"nothing was heard from it for {messages.SILENCE_SECONDS} s") from None
            raise
        finally:
            connection.calls -= 1

    def has_news(self) -> bool:
        return self._has_said_building or self._is_building()

    def beat(self) -> Any:
        self._has_said_building = self._is_building()
        request = pb.BeatRequest(is_building=self._has_said_building)
        return self._connections[-1].beat(request, metadata=self._metadata)

    def abandon_connections(self) -> asyncio.Future[Any]:
        """Fail all calls, and have the next ones connect anew. The aggregator may be at another address."""
        silent = self._connections
        self._connections = [self._open(self._credentials)]
        for connection in silent:
            connection.has_fallen_silent = True
            connection.is_replaced.set()
        return asyncio.gather(*(connection.channel.close(None) for connection in silent))

    async def download(self, wanted: Wanted) -> Unpacker:
        """Return the unpacker that has the whole download."""
        if not self._heartbeat.is_first_release:
            with contextlib.suppress(Incompatible), self._connection() as connection:
                call = connection.fetch(metadata=self._metadata)
                try:
                    return await self._keeping_reason(connection, self._transfers.fetch(call, wanted))
                finally:
                    call.cancel()
        request = pb.DownloadRequest(model_id=wanted.model_id, held_model_id=wanted.held_model_id)
        with self._connection() as connection:
            call = connection.download(request, metadata=self._metadata)
            try:
                return await self._transfers.download(call, wanted)
            finally:
                call.cancel()

    async def submit(self, report: Report, tensors: Outgoing | None = None) -> messages.Receipt:
        outgoing = tensors or Outgoing(chunks.Parcel())
        with self._connection() as connection:
            call = connection.open_submit
            connection.open_submit = None
            if call is None or call.done():
                call = connection.submit(metadata=self._metadata)
            try:
                upload = self._transfers.submit(call, report, outgoing, self._max_unasked_bytes)
                receipt = await self._keeping_reason(connection, upload)
                if receipt.stays_open and connection.open_submit is None:
                    connection.open_submit = call
                return receipt
            finally:
                if call is not connection.open_submit:
                    call.cancel()

    async def _keeping_reason(self, connection: _Connection, transfer: Awaitable[T]) -> T:
        """Await a transfer. If its call ends during a write, grpc.aio reports INTERNAL, not the reason."""
        try:
            return await transfer
        except grpc.aio.AioRpcError as error:
            if error.code() is not grpc.StatusCode.INTERNAL:
                raise
            await self._raise_if_refused(connection)
            raise CallFailed(f"a transfer was cut short ({error.details()})") from None

    async def _raise_if_refused(self, connection: _Connection) -> None:
        """Find out whether the aggregator refuses this site. A beat is checked just as a transfer is."""
        try:
            await connection.beat(pb.BeatRequest(), metadata=self._metadata, timeout=messages.BEAT_SECONDS)
        except grpc.aio.AioRpcError as error:
            if error.code() is not grpc.StatusCode.DEADLINE_EXCEEDED:
                raise
