"""A site's calls to the aggregator."""

import asyncio
import contextlib
import itertools
import uuid
from collections.abc import AsyncIterator
from typing import Any

import grpc

from fedkeel.pki.credentials import Credentials
from fedkeel.rounds.tasks import Report
from fedkeel.transport import chunks, messages
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport.channels import CallFailed, open_channel, translated_errors
from fedkeel.transport.unpacker import Unpacker

_SERVICE = f"/{messages.AGGREGATOR_SERVICE}"


class SiteClient:
    def __init__(self, address: str, credentials: Credentials, site: str) -> None:
        self._channel = channel = open_channel(address, credentials)
        self._metadata = ((messages.SITE_HEADER, site), (messages.INSTANCE_HEADER, uuid.uuid4().hex))
        self._join: Any = channel.unary_stream(f"{_SERVICE}/Join", pb.JoinRequest.SerializeToString)
        self._download: Any = channel.unary_stream(
            f"{_SERVICE}/Download", pb.DownloadRequest.SerializeToString
        )
        self._submit: Any = channel.stream_stream(f"{_SERVICE}/Submit", None, pb.Receipt.FromString)
        self._beat: Any = channel.unary_unary(
            f"{_SERVICE}/Beat", pb.BeatRequest.SerializeToString, pb.BeatReply.FromString
        )
        self._max_unasked_bytes: int | None = None
        self._open_submit: Any = None
        """A call costs as much as half a megabyte, so one serves report after report."""

    async def close(self) -> None:
        await self._channel.close(None)

    async def wait_until_connected(self, timeout_seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(timeout_seconds):
                await self._channel.channel_ready()

    async def join(self) -> AsyncIterator[messages.Directive]:
        request = pb.JoinRequest(protocol_version=messages.PROTOCOL_VERSION, features=messages.FEATURES)
        beating = asyncio.create_task(self._keep_beating())
        try:
            with translated_errors():
                async for content in self._join(request, metadata=self._metadata):
                    if isinstance(directive := messages.read_directive(content), messages.Welcome):
                        self._max_unasked_bytes = directive.max_unasked_bytes
                    yield directive
        finally:
            beating.cancel()

    async def _keep_beating(self) -> None:
        """No answer is waited for: it may queue behind a download, and an older aggregator has none."""
        with contextlib.suppress(grpc.aio.UsageError):
            await asyncio.sleep(messages.BEAT_SECONDS)
            while True:
                call = self._beat(pb.BeatRequest(), metadata=self._metadata)
                try:
                    await asyncio.sleep(messages.BEAT_SECONDS)
                finally:
                    call.cancel()

    async def download(self, model_id: str, unpacker: Unpacker, held_model_id: str = "") -> None:
        request = pb.DownloadRequest(model_id=model_id, held_model_id=held_model_id)
        call = self._download(request, metadata=self._metadata)
        try:
            with translated_errors():
                async for content in call:
                    unpacker.feed(chunks.parse(content))
        finally:
            call.cancel()

    async def submit(self, report: Report, tensors: chunks.Parcel | None = None) -> messages.Receipt:
        contents = (tensors or chunks.Parcel()).chunks(
            report, keep_open=True, max_first_bytes=self._max_unasked_bytes
        )
        call, self._open_submit = self._open_submit, None
        if call is None or call.done():
            call = self._submit(metadata=self._metadata)
        try:
            with translated_errors():
                for batch in (itertools.islice(contents, 1), contents):
                    # If the aggregator has ended the call, reading says why.
                    with contextlib.suppress(asyncio.InvalidStateError, grpc.aio.AioRpcError):
                        for content in batch:
                            await call.write(content)
                    receipt = await call.read()
                    if not isinstance(receipt, pb.Receipt):
                        break
                    if receipt.verdict != pb.Receipt.PROCEED:
                        if receipt.stays_open and self._open_submit is None:
                            self._open_submit = call
                        return messages.read_receipt(receipt)
        finally:
            if call is not self._open_submit:
                call.cancel()
        raise CallFailed("the aggregator ended an upload without a receipt")
