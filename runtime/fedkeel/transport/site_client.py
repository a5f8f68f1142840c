"""A site's calls to the aggregator."""

import asyncio
import contextlib
import itertools
import uuid
from collections.abc import AsyncIterator, Sequence
from typing import Any

import grpc

from fedkeel.codec.tensor_codec import Encoded
from fedkeel.pki.credentials import Credentials
from fedkeel.rounds.tasks import Report
from fedkeel.transport import chunks, messages
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport.channels import CallFailed, open_channel, translated_errors

_SERVICE = f"/{messages.AGGREGATOR_SERVICE}"


class SiteClient:
    def __init__(self, address: str, credentials: Credentials, site: str) -> None:
        self._channel = channel = open_channel(address, credentials)
        self._metadata = ((messages.SITE_HEADER, site), (messages.INSTANCE_HEADER, uuid.uuid4().hex))
        self._join: Any = channel.unary_stream(
            f"{_SERVICE}/Join", pb.JoinRequest.SerializeToString, pb.Directive.FromString
        )
        self._download: Any = channel.unary_stream(
            f"{_SERVICE}/Download", pb.DownloadRequest.SerializeToString
        )
        self._submit: Any = channel.stream_stream(f"{_SERVICE}/Submit", None, pb.Receipt.FromString)
        self._beat: Any = channel.unary_unary(
            f"{_SERVICE}/Beat", pb.BeatRequest.SerializeToString, pb.BeatReply.FromString
        )

    async def close(self) -> None:
        await self._channel.close(None)

    async def wait_until_connected(self, timeout_seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._channel.channel_ready(), timeout_seconds)

    async def join(self) -> AsyncIterator[messages.Directive]:
        request = pb.JoinRequest(protocol_version=messages.PROTOCOL_VERSION, features=messages.FEATURES)
        beating = asyncio.create_task(self._keep_beating())
        try:
            with translated_errors():
                async for directive in self._join(request, metadata=self._metadata):
                    yield messages.read_directive(directive)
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

    async def download(self, model_id: str, unpacker: chunks.Unpacker, held_model_id: str = "") -> None:
        request = pb.DownloadRequest(model_id=model_id, held_model_id=held_model_id)
        call = self._download(request, metadata=self._metadata)
        try:
            with translated_errors():
                async for content in call:
                    unpacker.feed(chunks.parse(content))
        finally:
            call.cancel()

    async def submit(self, report: Report, tensors: Sequence[Encoded] = ()) -> messages.Receipt:
        contents = chunks.pack(tensors, report)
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
                        return messages.read_receipt(receipt)
        finally:
            call.cancel()
        raise CallFailed("the aggregator ended an upload without a receipt")
