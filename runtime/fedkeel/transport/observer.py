"""The calls with which the operator and the launcher follow a run."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import grpc

from fedkeel.pki.credentials import CredentialsSource
from fedkeel.status.live import RunStatus
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport.channels import CallFailed, open_channel, translated_errors

CONTROL_SERVICE = "fedkeel.v1.Control"
"""It is not in messages.py, because the operator would then load numpy."""
_RELEASE_TIMEOUT_SECONDS = 10
_CONNECT_TIMEOUT_SECONDS = 3600
"""An attempt to connect ends after this long, so that its certificate does not expire while it waits."""


class Observer:
    """A client of the aggregator's control service. Each call connects anew, with current credentials."""

    def __init__(self, address: str, credentials: CredentialsSource) -> None:
        self._address = address
        self._credentials = credentials

    async def watch(self) -> AsyncIterator[RunStatus]:
        """Wait for the aggregator, then yield its status at every change until the connection breaks."""
        async with self._channel() as channel:
            try:
                async with asyncio.timeout(_CONNECT_TIMEOUT_SECONDS):
                    await channel.channel_ready()
            except TimeoutError:
                raise CallFailed("no answer") from None
            watch: Any = channel.unary_stream(
                f"/{CONTROL_SERVICE}/Watch", pb.WatchRequest.SerializeToString, pb.Status.FromString
            )
            async for status in watch(pb.WatchRequest()):
                yield RunStatus.model_validate_json(status.json)

    async def release(self) -> None:
        """Tell the aggregator that the run's end has been seen, so that it may exit."""
        async with self._channel() as channel:
            release: Any = channel.unary_unary(
                f"/{CONTROL_SERVICE}/Release", pb.ReleaseRequest.SerializeToString, pb.ReleaseReply.FromString
            )
            await release(pb.ReleaseRequest(), timeout=_RELEASE_TIMEOUT_SECONDS)

    @contextlib.asynccontextmanager
    async def _channel(self) -> AsyncIterator[grpc.aio.Channel]:
        channel = open_channel(self._address, self._credentials())
        try:
            with translated_errors():
                yield channel
        finally:
            await channel.close(None)
