"""Keeps one site's transfers from crowding out the others'."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from fedkeel.transport.chunks import CHUNK_BYTES

SECONDS_PER_CHUNK = 120
"""A transfer that is slower than this is ended, and the site starts it again."""
_LARGE_TRANSFERS = 4
_SMALL_TRANSFERS = 32
"""A small transfer fits one chunk. These two limits bound the memory that gRPC buffers."""
_UNASKED_BYTES = 2**26


def max_unasked_bytes(site_count: int) -> int:
    """The size up to which a bundle travels without waiting for a slot.

    The size shrinks as sites are added, so that all sites' copies together fit in `_UNASKED_BYTES`.
    """
    return min(CHUNK_BYTES, _UNASKED_BYTES // site_count)


class Pace:
    """Ends a transfer that is too slow.

    The time allowed grows with the bytes moved, not the chunks, so tiny chunks cannot hold a slot for ever.
    """

    def __init__(self) -> None:
        self._seconds_left: float = SECONDS_PER_CHUNK

    @contextlib.asynccontextmanager
    async def waiting(self) -> AsyncIterator[None]:
        clock = asyncio.get_running_loop().time
        started_at = clock()
        async with asyncio.timeout(self._seconds_left):
            yield
        self._seconds_left -= clock() - started_at

    def moved(self, nbytes: int) -> None:
        earned = SECONDS_PER_CHUNK * nbytes / CHUNK_BYTES
        self._seconds_left = min(SECONDS_PER_CHUNK, self._seconds_left + earned)


class TransferLimits:
    """The slots for the transfers in one direction."""

    def __init__(self) -> None:
        self.large = asyncio.Semaphore(_LARGE_TRANSFERS)
        self.small = asyncio.Semaphore(_SMALL_TRANSFERS)
        self._by_site: dict[str, asyncio.Timeout] = {}

    @contextlib.asynccontextmanager
    async def only_one_for(self, site: str) -> AsyncIterator[None]:
        """Allow a site one transfer at a time. If it starts another, this one ends with TimeoutError."""
        earlier = self._by_site.get(site)
        if earlier and not earlier.expired():
            earlier.reschedule(asyncio.get_running_loop().time())
        async with asyncio.timeout(None) as ours:
            self._by_site[site] = ours
            try:
                yield
            finally:
                if self._by_site.get(site) is ours:
                    del self._by_site[site]
