"""Bounds the bytes that a process's transfers buffer together, without making any of them wait."""

import contextlib
from collections.abc import Iterator
from dataclasses import dataclass

_MIN_SHARE_BYTES = 2**16
_RECEIVING_BYTES = 64 * 2**20
_SENDING_BYTES = 8 * 2**20


class Budget:
    """The bytes that a process's transfers in one direction may buffer together.

    Each transfer gets a small minimum even if nothing is left, and those minimums are on top of the budget.
    """

    def __init__(self, nbytes: int) -> None:
        self._nbytes = nbytes
        self._held: dict[Share, int] = {}
        self._short: set[Share] = set()
        """The transfers that want an equal part of the budget, and have less."""
        self.held_bytes = 0

    @classmethod
    def for_receiving(cls) -> "Budget":
        """A budget for windows, which gRPC buffers if the process reads more slowly than its peers send."""
        return cls(_RECEIVING_BYTES)

    @classmethod
    def for_sending(cls) -> "Budget":
        """A budget for chunks, each of which gRPC holds a few copies of until the kernel has taken it."""
        return cls(_SENDING_BYTES)

    @contextlib.contextmanager
    def share(self) -> Iterator["Share"]:
        share = Share(self)
        self._held[share] = 0
        try:
            yield share
        finally:
            self.held_bytes -= self._held.pop(share)
            self._short.discard(share)

    def resize(self, share: "Share", wanted_bytes: int) -> int:
        self._short.discard(share)
        others = self.held_bytes - self._held[share]
        equal_part = self._nbytes // len(self._held)
        nbytes = min(wanted_bytes, self._nbytes - others)
        if self._short:
            nbytes = min(nbytes, equal_part)
        nbytes = max(nbytes, _MIN_SHARE_BYTES)
        if nbytes < min(wanted_bytes, equal_part):
            self._short.add(share)
        self._held[share] = nbytes
        self.held_bytes = others + nbytes
        return nbytes


@dataclass(frozen=True, eq=False)
class Share:
    """One transfer's part of a budget."""

    budget: Budget

    def resize(self, wanted_bytes: int) -> int:
        """Give back what this share holds, and return how many bytes it holds instead."""
        return self.budget.resize(self, wanted_bytes)
