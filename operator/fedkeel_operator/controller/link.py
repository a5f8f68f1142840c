"""The operator's connection to one aggregator."""

import asyncio
import contextlib
import logging
from collections.abc import Callable
from datetime import UTC, datetime

from fedkeel.pki.authority import Authority
from fedkeel.pki.credentials import OBSERVER_NAME
from fedkeel.status.live import RunStatus
from fedkeel.transport.channels import CallFailed
from fedkeel.transport.observer import Observer

log = logging.getLogger(__name__)

_RETRY_SECONDS = 1


class Link:
    """Follows an aggregator's status in the background, and reconnects whenever the stream breaks."""

    def __init__(self, address: str, authority: Authority, on_change: Callable[[], None]) -> None:
        self.authority = authority
        self._observer = Observer(address, lambda: authority.issue_client(OBSERVER_NAME, datetime.now(UTC)))
        self._on_change = on_change
        self._latest: RunStatus | None = None
        self._task = asyncio.create_task(self._follow(address))

    def status_for(self, generation: int) -> RunStatus | None:
        """Return the latest status, or None if the aggregator is unreachable or runs another generation."""
        if self._latest and self._latest.generation == generation:
            return self._latest
        return None

    async def release(self) -> None:
        """Tell the aggregator that its outcome is recorded, so that it may exit. A failed call is ignored."""
        with contextlib.suppress(CallFailed):
            await self._observer.release()

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _follow(self, address: str) -> None:
        while True:
            try:
                async for status in self._observer.watch():
                    self._latest = status
                    self._on_change()
            except CallFailed as error:
                log.info("Lost the aggregator at %s: %s", address, error)
            except Exception:
                log.exception("Cannot follow the aggregator at %s", address)
            self._latest = None
            self._on_change()
            await asyncio.sleep(_RETRY_SECONDS)
