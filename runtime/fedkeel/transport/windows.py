"""Decides how many bytes of a transfer may be under way.

The receiver gives the sender a window, which is as large as the link needs to stay full. A slow link needs a
small one, so it leaves nearly all of the process's budget to the others.
"""

import asyncio
import contextlib
import logging
import math
from collections.abc import Iterator

from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport.budget import Budget, Share
from fedkeel.transport.progress import PROGRESS_SECONDS

log = logging.getLogger(__name__)

MAX_WINDOW_BYTES = 32 * 2**20
"""This fills 1 Gbit/s at a round-trip time of 200 ms."""
_FIRST_WINDOW_BYTES = 2**18
_MIN_WINDOW_BYTES = 2**12
_ROUND_TRIPS = 4
"""A window is what the link has delivered in this many round trips, so one that is too small grows."""
_MIN_HORIZON_SECONDS = 0.2
"""On a short link, a smaller window would only cost more credits and smaller chunks."""
_MAX_HORIZON_SECONDS = 2
_WINDOWS_PER_BREAK = 10
"""A break loses up to a window. So on a link that keeps breaking, this many windows fit between breaks."""
_BREAKS_TO_FORGET = 4
"""A link counts as mended once it has carried this many times as much as before its last break."""
_CREDITS_PER_WINDOW = 4
_CREDIT_SECONDS = 1
"""A receiver gives credit at least this often, which also shows the sender how far the transfer is."""
_DEFAULT_TCP_BYTES = range(int(2.5 * 2**20), 4 * 2**20)
"""What TCP moves in a round trip when Linux's default buffers hold it back."""


class Window:
    """The window that one direction of a site's link needs. It is kept from one transfer to the next."""

    def __init__(self, site: str) -> None:
        self._site = site
        self._recent_bytes: float = _FIRST_WINDOW_BYTES
        self._round_trip_seconds = math.inf
        self._bytes_before_break = 0
        """How much arrived between the last two breaks."""
        self._bytes_since_break = 0
        self._has_broken = False
        self._has_warned = False

    @contextlib.contextmanager
    def call(self, budget: Budget) -> Iterator["Credits"]:
        """Give the credits of one call. If it breaks, the next starts small, so that chunks get through."""
        with budget.share() as share:
            credits = Credits(self, share)
            try:
                yield credits
            except BaseException:
                self._note_break()
                raise
        self._warn_if_tcp_is_the_limit(credits.received_bytes, credits.seconds)

    @property
    def nbytes(self) -> int:
        nbytes = min(int(self._recent_bytes), MAX_WINDOW_BYTES)
        if self._has_broken and self._bytes_since_break <= _BREAKS_TO_FORGET * self._bytes_before_break:
            nbytes = min(nbytes, max(self._bytes_before_break, self._bytes_since_break) // _WINDOWS_PER_BREAK)
        return max(nbytes, _MIN_WINDOW_BYTES)

    def note_round_trip(self, seconds: float) -> None:
        """Keep the shortest round trip, because any longer one has waited in a queue."""
        self._round_trip_seconds = min(self._round_trip_seconds, seconds)

    def note_arrival(self, nbytes: int, seconds: float) -> None:
        """Count bytes that arrived over this many seconds. Earlier bytes fade over a few round trips."""
        horizon = min(
            max(_ROUND_TRIPS * self._round_trip_seconds, _MIN_HORIZON_SECONDS), _MAX_HORIZON_SECONDS
        )
        age = seconds / horizon
        mean_remaining = -math.expm1(-age) / age if age else 1
        self._recent_bytes = self._recent_bytes * math.exp(-age) + nbytes * mean_remaining
        self._bytes_since_break += nbytes

    def _note_break(self) -> None:
        self._has_broken = True
        self._bytes_before_break = self._bytes_since_break
        self._bytes_since_break = 0
        self._recent_bytes = min(self.nbytes, _FIRST_WINDOW_BYTES)

    def _warn_if_tcp_is_the_limit(self, nbytes: int, seconds: float) -> None:
        if self._has_warned or seconds < PROGRESS_SECONDS or not nbytes:
            return
        if int(nbytes / seconds * self._round_trip_seconds) in _DEFAULT_TCP_BYTES:
            self._has_warned = True
            log.warning(
                "%s: A transfer ran at %.0f Mbit/s, which is all that Linux's default TCP buffers allow at a "
                "round trip of %.0f ms. If the link is faster, raise the last number of the sysctls "
                "net.ipv4.tcp_wmem and net.ipv4.tcp_rmem to 67108864, at the site and at the aggregator",
                self._site,
                8 * nbytes / seconds / 1e6,
                1000 * self._round_trip_seconds,
                extra={"site": self._site},
            )


class Credits:
    """The receiver's end of one call. It counts what arrives, and says when to let the sender go on."""

    def __init__(self, window: Window, share: Share) -> None:
        self.received_bytes = 0
        self._window = window
        self._share = share
        self._clock = asyncio.get_running_loop().time
        self._began_at = self._clock()
        self._arrived_at = self._began_at
        self._last = pb.Credit()
        self._last_at = self._began_at

    @property
    def seconds(self) -> float:
        return self._clock() - self._began_at

    @property
    def is_due(self) -> bool:
        used_bytes = self.received_bytes - self._last.received_bytes
        if used_bytes * _CREDITS_PER_WINDOW >= self._last.window_bytes:
            return True
        return self._clock() - self._last_at >= _CREDIT_SECONDS

    def note_arrival(self, nbytes: int) -> None:
        seconds = self._clock() - self._arrived_at
        self._arrived_at += seconds
        if self.received_bytes:
            self._window.note_arrival(nbytes, seconds)
        else:
            self._window.note_round_trip(seconds)
        self.received_bytes += nbytes

    def give(self, offset: int) -> pb.Credit:
        window_bytes = self._share.resize(self._window.nbytes)
        self._last = pb.Credit(offset=offset, received_bytes=self.received_bytes, window_bytes=window_bytes)
        self._last_at = self._clock()
        return self._last
