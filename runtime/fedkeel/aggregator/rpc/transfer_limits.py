"""Keeps one site's calls from using up the aggregator's memory."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from fedkeel.transport.chunks import CHUNK_BYTES

SECONDS_PER_CHUNK = 120
"""A transfer that is slower than this is ended, and the site goes on with it in a new call."""
_UNASKED_BYTES = 2**26


def max_unasked_bytes(site_count: int) -> int:
    """The size up to which a bundle travels without waiting for credit.

    `site_count` is how many sites may send or get one at once. All their copies fit in `_UNASKED_BYTES`.
    """
    return min(CHUNK_BYTES, _UNASKED_BYTES // max(1, site_count))


class Pace:
    """Ends a transfer that is too slow.

    The time allowed grows with the bytes moved, not the chunks, so tiny chunks cannot keep a call for ever.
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


class OnePerSite:
    """The transfers in one direction, of which each site may have one."""

    def __init__(self) -> None:
        self._by_site: dict[str, asyncio.Timeout] = {}

    @contextlib.asynccontextmanager
    async def transfer(self, site: str) -> AsyncIterator[None]:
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
