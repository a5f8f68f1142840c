"""What the aggregator knows of each site's link: whether it is slow, and how far its transfer is.

Packing differences trades processor time for bytes. So a link counts as slow only if a transfer waits for the
link itself. A transfer that is slow because the aggregator serves many sites would only get slower.
"""

import asyncio
import contextlib
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from enum import StrEnum
from time import process_time

from fedkeel.transport.progress import PROGRESS_SECONDS, how_far

_FAST_BYTES_PER_SECOND = 100e6
"""Packing a difference runs at a few times this rate, so it cannot speed up a link that is faster."""
_BUSY_BYTES_PER_SECOND = 200e6
_BUSY_SHARE = 0.5
"""The aggregator is busy if all transfers together have that rate, or if it uses this share of a core."""
_SAMPLE_SECONDS = 0.5
_SLOW_SHARE = 0.25
"""A link counts as slow if a transfer has waited for it for this share of its time."""
_UNMEASURED_TRANSFERS = 4
"""A slow link counts as fast again after this many transfers that were too short to measure."""


class Direction(StrEnum):
    """What a site is doing in a transfer."""

    DOWN = "downloading"
    UP = "uploading"


@dataclass(frozen=True)
class _Sample:
    """The counters at one moment."""

    seconds: float
    cpu_seconds: float
    own_bytes: int
    all_bytes: int

    def has_waited_for_link(self, before: "_Sample") -> bool:
        seconds = self.seconds - before.seconds
        return (
            self.own_bytes - before.own_bytes < _FAST_BYTES_PER_SECOND * seconds
            and self.all_bytes - before.all_bytes < _BUSY_BYTES_PER_SECOND * seconds
            and self.cpu_seconds - before.cpu_seconds < _BUSY_SHARE * seconds
        )


class Meter:
    """Follows one call's transfer, and finds out whether the link is what holds it up."""

    def __init__(self, links: "Links", site: str, direction: Direction, total_bytes: int) -> None:
        self.site = site
        self.direction = direction
        self.total_bytes = total_bytes
        self.done_bytes = 0
        self._links = links
        self._clock = asyncio.get_running_loop().time
        self._received_bytes = 0
        self._sample = self._take_sample()
        self._began_at = self._sample.seconds
        self._slow_seconds = 0.0

    @property
    def is_long(self) -> bool:
        return self._clock() - self._began_at >= PROGRESS_SECONDS

    @property
    def is_slow(self) -> bool | None:
        """Whether the link has been slow so far, or None if the transfer has been too short to tell."""
        sampled_seconds = self._sample.seconds - self._began_at
        if not sampled_seconds:
            return None
        return self._slow_seconds >= _SLOW_SHARE * sampled_seconds

    def moved(self, done_bytes: int, received_bytes: int) -> None:
        """Note how much of the data has arrived, and how many bytes that has taken in this call."""
        self.done_bytes = done_bytes
        self._links.received_bytes += received_bytes - self._received_bytes
        self._received_bytes = received_bytes
        before = self._sample
        if self._clock() - before.seconds >= _SAMPLE_SECONDS:
            self._sample = self._take_sample()
            if self._sample.has_waited_for_link(before):
                self._slow_seconds += self._sample.seconds - before.seconds
        self._links.review(self)

    def _take_sample(self) -> _Sample:
        return _Sample(self._clock(), process_time(), self._received_bytes, self._links.received_bytes)


class Links:
    """Keeps the sites' running transfers, and what earlier ones have shown.

    `on_progress` is called now and then while a long transfer runs. `on_slow` is called if a link is slow.
    """

    def __init__(self, on_progress: Callable[[], None], on_slow: Callable[[], None]) -> None:
        self._on_progress = on_progress
        self._on_slow = on_slow
        self.received_bytes = 0
        """How many bytes have arrived so far, over all links and in both directions."""
        self._announced_at = 0.0
        self._meters: dict[str, Meter] = {}
        self._verdicts: defaultdict[str, dict[Direction, int]] = defaultdict(dict)
        """By site and direction, for how many more transfers the link counts as slow."""

    def is_slow(self, site: str, direction: Direction) -> bool:
        """Whether a transfer gains by packing. Until a direction is measured, the other one decides."""
        verdicts = self._verdicts[site]
        return bool(verdicts.get(direction, any(verdicts.values())))

    def progress(self) -> dict[str, str]:
        """By site, how far its transfer is, if that has been running for long."""
        return {
            site: f"{meter.direction} {how_far(meter.done_bytes, meter.total_bytes)}"
            for site, meter in self._meters.items()
            if meter.is_long
        }

    @contextlib.contextmanager
    def transfer(self, site: str, direction: Direction, total_bytes: int) -> Iterator[Meter]:
        meter = Meter(self, site, direction, total_bytes)
        self._meters[site] = meter
        try:
            yield meter
        finally:
            # A link stays slow until a whole transfer says otherwise. Parts of a model that pack very well
            # keep the aggregator busy for a moment, and sending the next part whole would cost far more.
            if meter.is_slow is False:
                self._verdicts[site][direction] = 0
            elif meter.is_slow is None and self.is_slow(site, direction):
                left = self._verdicts[site].get(direction, _UNMEASURED_TRANSFERS)
                self._verdicts[site][direction] = left - 1
            if self._meters.get(site) is meter:
                del self._meters[site]
            if meter.is_long:
                self._on_progress()

    def review(self, meter: Meter) -> None:
        """Act on what a running transfer has shown so far."""
        if meter.is_slow:
            self._verdicts[meter.site][meter.direction] = _UNMEASURED_TRANSFERS
            self._on_slow()
        now = asyncio.get_running_loop().time()
        if meter.is_long and now - self._announced_at >= PROGRESS_SECONDS:
            self._announced_at = now
            self._on_progress()
