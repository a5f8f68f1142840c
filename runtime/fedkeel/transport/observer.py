"""The calls with which the operator and the launcher follow a run."""

from collections.abc import AsyncIterator
from typing import Any

from fedkeel.pki.credentials import Credentials
from fedkeel.status.live import RunStatus
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport.channels import open_channel, translated_errors
from fedkeel.transport.messages import CONTROL_SERVICE

_RELEASE_TIMEOUT_SECONDS = 10


class Observer:
    def __init__(self, address: str, credentials: Credentials) -> None:
        self._channel = channel = open_channel(address, credentials)
        self._watch: Any = channel.unary_stream(
            f"/{CONTROL_SERVICE}/Watch", pb.WatchRequest.SerializeToString, pb.Status.FromString
        )
        self._release: Any = channel.unary_unary(
            f"/{CONTROL_SERVICE}/Release", pb.ReleaseRequest.SerializeToString, pb.ReleaseReply.FromString
        )

    async def close(self) -> None:
        await self._channel.close(None)

    async def watch(self) -> AsyncIterator[RunStatus]:
        """Wait for the aggregator, then yield its status at every change until the connection breaks."""
        with translated_errors():
            async for status in self._watch(pb.WatchRequest(), wait_for_ready=True):
                yield RunStatus.model_validate_json(status.json)

    async def release(self) -> None:
        with translated_errors():
            await self._release(pb.ReleaseRequest(), timeout=_RELEASE_TIMEOUT_SECONDS)
