"""Decides how many bytes of a transfer may be under way.

The receiver gives the sender a window, which is as large as the link needs to stay full. A slow link needs a
small one, so it leaves nearly all of the process's budget to the others. No transfer ever waits for another.
"""

import asyncio
import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass

from fedkeel.transport import federation_pb2 as pb

MAX_WINDOW_BYTES = 32 * 2**20
"""This fills 1 Gbit/s at a round-trip time of 200 ms."""
_FIRST_WINDOW_BYTES = 2**18
_MIN_SHARE_BYTES = 2**16
_RECEIVING_BYTES = 64 * 2**20
_SENDING_BYTES = 8 * 2**20
_ROUND_TRIPS = 4
"""A window is what the link has delivered in this many round trips, so one that is too small grows."""
_MIN_HORIZON_SECONDS = 0.1
_MAX_HORIZON_SECONDS = 2
_CREDITS_PER_WINDOW = 4
_CREDIT_SECONDS = 1
"""A receiver gives credit at least this often, which also shows the sender how far the transfer is."""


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


class Window:
    """The window that one direction of one link needs. It is kept from one transfer to the next."""

    def __init__(self) -> None:
        self._recent_bytes: float = _FIRST_WINDOW_BYTES
        self._horizon_seconds: float = _MAX_HORIZON_SECONDS

    @property
    def nbytes(self) -> int:
        return min(int(self._recent_bytes), MAX_WINDOW_BYTES)

    @contextlib.contextmanager
    def call(self, budget: Budget) -> Iterator["Credits"]:
        """Give the credits of one call. If it breaks, the next starts small, so that chunks get through."""
        try:
            with budget.share() as share:
                yield Credits(self, share)
        except BaseException:
            self._recent_bytes = min(self._recent_bytes, _FIRST_WINDOW_BYTES)
            raise

    def note_round_trip(self, seconds: float) -> None:
        """Keep the shortest round trip, because any longer one has waited in a queue."""
        horizon = max(_ROUND_TRIPS * seconds, _MIN_HORIZON_SECONDS)
        self._horizon_seconds = min(self._horizon_seconds, horizon)

    def note_arrival(self, nbytes: int, seconds: float) -> None:
        """Count bytes that arrived over this many seconds. Earlier bytes fade over the horizon."""
        age = seconds / self._horizon_seconds
        remaining = math.exp(-age)
        mean_remaining = -math.expm1(-age) / age if age else 1
        self._recent_bytes = self._recent_bytes * remaining + nbytes * mean_remaining


class Credits:
    """The receiver's end of one call. It counts what arrives, and says when to let the sender go on."""

    def __init__(self, window: Window, share: Share) -> None:
        self._window = window
        self._share = share
        self._clock = asyncio.get_running_loop().time
        self._received_bytes = 0
        self._arrived_at = self._clock()
        self._last = pb.Credit()
        self._last_at = self._clock()

    def note_arrival(self, nbytes: int) -> None:
        seconds = self._clock() - self._arrived_at
        self._arrived_at += seconds
        if self._received_bytes:
            self._window.note_arrival(nbytes, seconds)
        else:
            self._window.note_round_trip(seconds)
        self._received_bytes += nbytes

    @property
    def is_due(self) -> bool:
        used_bytes = self._received_bytes - self._last.received_bytes
        if used_bytes * _CREDITS_PER_WINDOW >= self._last.window_bytes:
            return True
        return self._clock() - self._last_at >= _CREDIT_SECONDS

    def give(self, offset: int) -> pb.Credit:
        window_bytes = self._share.resize(self._window.nbytes)
        self._last = pb.Credit(offset=offset, received_bytes=self._received_bytes, window_bytes=window_bytes)
        self._last_at = self._clock()
        return self._last
