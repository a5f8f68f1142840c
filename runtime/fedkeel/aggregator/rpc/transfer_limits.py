"""Keeps one site's transfers from crowding out the others'."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from fedkeel.transport.chunks import CHUNK_BYTES

SECONDS_PER_CHUNK = 120
"""A transfer that is slower than this gives up its place; the site starts it again."""
_LARGE_TRANSFERS = 4
_SMALL_TRANSFERS = 32
"""A small one fits a chunk. These two bound what gRPC buffers."""
_UNASKED_BYTES = 2**26


def max_unasked_bytes(site_count: int) -> int:
    """A model this small travels without waiting for a place, since all sites' copies together are small."""
    return min(CHUNK_BYTES, _UNASKED_BYTES // site_count)


class Pace:
    """Time is earned by the byte, so a trickle of tiny chunks cannot hold a place for ever."""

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


class Lanes:
    """One direction's transfers."""

    def __init__(self) -> None:
        self.large = asyncio.Semaphore(_LARGE_TRANSFERS)
        self.small = asyncio.Semaphore(_SMALL_TRANSFERS)
        self._by_site: dict[str, asyncio.Timeout] = {}

    @contextlib.asynccontextmanager
    async def only_one_for(self, site: str) -> AsyncIterator[None]:
        """A site makes one transfer at a time, so its next ends this one, with TimeoutError."""
        if (earlier := self._by_site.get(site)) and not earlier.expired():
            earlier.reschedule(asyncio.get_running_loop().time())
        async with asyncio.timeout(None) as ours:
            self._by_site[site] = ours
            try:
                yield
            finally:
                if self._by_site.get(site) is ours:
                    del self._by_site[site]
