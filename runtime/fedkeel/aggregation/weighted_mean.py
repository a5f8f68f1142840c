"""FedAvg (McMahan et al., https://arxiv.org/abs/1602.05629): x = sum(w_i * x_i) / sum(w_i).

Sums are made in float64. Integers and booleans get the nearest whole value, ties to even. Weights are not
normalised, because their total comes last.
"""

import os
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

import numpy as np

from fedkeel.aggregation.reducer import Context, Contribution, Reduced, Sink
from fedkeel.aggregation.running_sums import RunningSums
from fedkeel.tensors.dtypes import Array, is_float
from fedkeel.tensors.layout import TensorInfo
from fedkeel.tensors.stored import BLOCK_ELEMENTS, Allocate, allocate_tensors

_ZERO = np.zeros(())
_THREADS = min(4, os.cpu_count() or 1)
_BLOCKS_WORTH_A_THREAD = 32


class WeightedMean:
    """Adds each update to a running sum and lets go of it, unless the sum would be the larger of the two."""

    def __init__(self, context: Context) -> None:
        self._infos = context.combined
        self._site_count = context.spec.site_count
        self._totals = None
        if running_sum_bytes(self._infos, self._site_count):
            self._totals = _Totals(self._infos, context.allocate)
        self._kept: list[Contribution] = []

    def add(self, contribution: Contribution) -> None:
        # Keep the update of the last site too. The mean is made next, and adds it without a pass of its own.
        if self._totals and self._totals.count < self._site_count - 1:
            self._totals.add(contribution)
        else:
            self._kept.append(contribution)

    def finish(self) -> Reduced:
        return Reduced(self._infos, _Mean(self._totals, self._kept).write)


def running_sum_bytes(infos: Sequence[TensorInfo], site_count: int) -> int:
    """The room that the mean takes beside the updates. It is 0 if keeping all updates takes no more."""
    sum_bytes = sum(8 * info.size for info in infos)
    if site_count * sum(info.nbytes for info in infos) <= sum_bytes:
        return 0
    return sum_bytes + sum(2 * info.nbytes for info in infos if not is_float(info.dtype))


def mean_of(infos: Sequence[TensorInfo], updates: Sequence[Contribution]) -> Reduced:
    """The weighted mean of updates that a rule has kept."""
    return Reduced(infos, _Mean(None, updates).write)


class _Totals:
    """What the mean needs to know of the updates that it has let go of."""

    def __init__(self, infos: Sequence[TensorInfo], allocate: Allocate) -> None:
        self.count = 0
        self.weight = 0.0
        self.sums = RunningSums(infos, allocate)
        # float64 cannot hold every 64-bit integer, so the mean is kept within the values that were seen.
        # A large constant, such as a hash seed, then comes back exactly.
        whole = [info for info in infos if not is_float(info.dtype)]
        self.lows = dict(zip(whole, allocate_tensors(whole, allocate), strict=True))
        self.highs = dict(zip(whole, allocate_tensors(whole, allocate), strict=True))

    def add(self, update: Contribution) -> None:
        # The bounds come first, because widening them again after a full disk does no harm.
        self._widen_bounds(update)
        self.sums.add(lambda info, place: _weighted(update.tensors[info][place], update.weight))
        self.weight += update.weight
        self.count += 1

    def _widen_bounds(self, update: Contribution) -> None:
        for info, low in self.lows.items():
            high = self.highs[info]
            for place, block in update.tensors[info].blocks():
                low[place] = np.minimum(low[place], block) if self.count else block
                high[place] = np.maximum(high[place], block) if self.count else block


class _Mean:
    """The weighted mean of the updates that `earlier` has added up, and of some more that follow them."""

    def __init__(self, earlier: _Totals | None, updates: Sequence[Contribution]) -> None:
        self._earlier = earlier if earlier and earlier.count else None
        self._updates = updates
        self._weight = earlier.weight if earlier else 0.0
        # Avoid sum(), whose rounding depends on the version of Python.
        for update in updates:
            self._weight += update.weight

    def write(self, info: TensorInfo, into: Sink) -> None:
        """Write one tensor. A large one is shared among threads, because all sites wait."""
        starts = range(0, info.size, BLOCK_ELEMENTS)
        count = min(_THREADS, len(starts) // _BLOCKS_WORTH_A_THREAD)
        if count < 2:
            self._write_blocks(info, starts, into)
            return
        parts = (starts[len(starts) * n // count : len(starts) * (n + 1) // count] for n in range(count))
        with ThreadPoolExecutor(count) as threads:
            list(threads.map(self._write_blocks, repeat(info), parts, repeat(into)))

    def _write_blocks(self, info: TensorInfo, starts: range, into: Sink) -> None:
        size = info.size
        block_of = self._float_block if is_float(info.dtype) else self._whole_block
        with np.errstate(over="ignore", invalid="ignore"):
            for start in starts:
                place = slice(start, min(start + BLOCK_ELEMENTS, size))
                into[place] = block_of(info, place)

    def _float_block(self, info: TensorInfo, place: slice) -> Array:
        total = self._earlier.sums.block(info, place) if self._earlier else _ZERO
        for update in self._updates:
            term = _weighted(update.tensors[info][place], update.weight)
            total = np.add(total, term, out=term)
        # Without updates, `total` is the running sum itself, which has to stay as it is.
        mean: Array = np.divide(total, self._weight, out=total if self._updates else None)
        return mean

    def _whole_block(self, info: TensorInfo, place: slice) -> Array:
        if self._earlier:
            low = self._earlier.lows[info][place]
            high = self._earlier.highs[info][place]
        else:
            low = high = self._updates[0].tensors[info][place]
        for update in self._updates:
            block = update.tensors[info][place]
            low = np.minimum(low, block)
            high = np.maximum(high, block)
        return round_within(self._float_block(info, place), low, high)


def _weighted(block: Array, weight: float) -> Array:
    term = block.astype(np.float64)
    term *= weight
    return term


def round_within(mean: Array, low: Array, high: Array) -> Array:
    """Round a mean to the type of `low` and `high`, without leaving the range between them."""
    with np.errstate(invalid="ignore"):
        return np.where(mean >= high, high, np.clip(np.rint(mean).astype(low.dtype), low, high))
