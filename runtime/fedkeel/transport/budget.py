"""Bounds the bytes that a process's transfers buffer together, without making any of them wait."""

import asyncio
import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

_MIN_SHARE_BYTES = 2**16
_RECEIVING_BYTES = 64 * 2**20
_SENDING_BYTES = 16 * 2**20
_STALLED_SECONDS = 2


class Budget:
    """The bytes that a process's transfers in one direction may buffer together.

    Each transfer gets a small minimum even if nothing is left, and those minimums are on top of the budget. A
    share that has not been resized for `stalled_seconds` no longer counts.
    """

    def __init__(self, nbytes: int, stalled_seconds: float = math.inf) -> None:
        self._nbytes = nbytes
        self._stalled_seconds = stalled_seconds
        self._held: dict[Share, tuple[int, float]] = {}
        """Each share's bytes and when it got them, oldest first."""
        self._short: set[Share] = set()
        """The transfers that want an equal part of the budget, and have less."""
        self.held_bytes = 0

    @classmethod
    def for_receiving(cls) -> "Budget":
        """A budget for windows, which gRPC buffers if the process reads more slowly than its peers send.

        A stalled transfer's window is empty, so the others may have it.
        """
        return cls(_RECEIVING_BYTES, _STALLED_SECONDS)

    @classmethod
    def for_sending(cls) -> "Budget":
        """A budget for chunks, each of which gRPC holds a few copies of until the kernel has taken it."""
        return cls(_SENDING_BYTES)

    @contextlib.contextmanager
    def share(self) -> Iterator["Share"]:
        share = Share(self)
        try:
            yield share
        finally:
            self.release(share)

    def resize(self, share: "Share", wanted_bytes: int) -> int:
        now = asyncio.get_running_loop().time()
        self.release(share)
        self._release_stalled(now)
        equal_part = self._nbytes // (len(self._held) + 1)
        available = self._nbytes - self.held_bytes
        if self._short:
            available = min(available, equal_part)
        nbytes = min(wanted_bytes, max(available, _MIN_SHARE_BYTES))
        if nbytes < min(wanted_bytes, equal_part):
            self._short.add(share)
        self._held[share] = (nbytes, now)
        self.held_bytes += nbytes
        return nbytes

    def release(self, share: "Share") -> None:
        nbytes, _ = self._held.pop(share, (0, 0))
        self.held_bytes -= nbytes
        self._short.discard(share)

    def _release_stalled(self, now: float) -> None:
        while self._held:
            oldest, (_, resized_at) = next(iter(self._held.items()))
            if now - resized_at < self._stalled_seconds:
                return
            self.release(oldest)


@dataclass(frozen=True, eq=False)
class Share:
    """One transfer's part of a budget."""

    budget: Budget

    def resize(self, wanted_bytes: int) -> int:
        """Give back what this share holds, and return how many bytes it holds instead."""
        return self.budget.resize(self, wanted_bytes)

    def release(self) -> None:
        self.budget.release(self)
