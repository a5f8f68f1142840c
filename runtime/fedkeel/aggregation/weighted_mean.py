"""FedAvg (McMahan et al., https://arxiv.org/abs/1602.05629): x = sum(w_i * x_i) / sum(w_i).

Sums are made in float64. Integers and booleans get the nearest whole value, ties to even.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

import numpy as np

from fedkeel.aggregation.reducer import Context, Contribution, Reduced
from fedkeel.tensors.dtypes import Array, Bytes, is_float
from fedkeel.tensors.layout import TensorInfo
from fedkeel.tensors.stored import BLOCK_ELEMENTS, StoredTensor

_ZERO = np.zeros(())
_THREADS = min(4, os.cpu_count() or 1)
_BLOCKS_WORTH_A_THREAD = 32


class WeightedMean:
    """Adds each update to a running sum, and lets go of it."""

    def __init__(self, context: Context) -> None:
        self._means = {info: _TensorMean(info) for info in context.combined}
        self._memory = context.memory
        # Keep a running sum only for more than two sites, because a float64 sum is as large as two updates.
        self._keeps_a_sum = context.spec.site_count > 2

    def add(self, contribution: Contribution) -> None:
        for info, mean in self._means.items():
            mean.add(contribution.tensors[info], contribution.weight)
            if self._keeps_a_sum:
                mean.absorb(self._memory)

    def finish(self) -> Reduced:
        def write(info: TensorInfo, into: Array) -> None:
            self._means.pop(info).write(into)

        return Reduced(list(self._means), write)


def mean_of(infos: Sequence[TensorInfo], updates: Sequence[Contribution]) -> Reduced:
    """The weighted mean of updates that a rule has kept."""

    def write(info: TensorInfo, into: Array) -> None:
        mean = _TensorMean(info)
        for update in updates:
            mean.add(update.tensors[info], update.weight)
        mean.write(into)

    return Reduced(infos, write)


class _TensorMean:
    """The weighted mean of one tensor. Weights are not normalised, because their total comes last."""

    def __init__(self, info: TensorInfo) -> None:
        self._info = info
        self._waiting: list[tuple[StoredTensor, float]] = []
        self._sum: Array | None = None
        self._total_weight = 0.0
        # float64 cannot hold every 64-bit integer, so the mean is kept within the values that were seen.
        # A large constant, such as a hash seed, then comes back exactly.
        self._bounds: tuple[Array, Array] | None = None

    def add(self, tensor: StoredTensor, weight: float) -> None:
        self._waiting.append((tensor, weight))
        self._total_weight += weight
        if not is_float(self._info.dtype):
            values = tensor.array().reshape(-1)
            low, high = self._bounds or (values, values)
            self._bounds = np.minimum(low, values), np.maximum(high, values)

    def absorb(self, memory: Callable[[int], Bytes]) -> None:
        """Move the waiting tensors into the sum, so that their memory comes free."""
        total = self._sum
        if total is None:
            total = memory(8 * self._info.size).view(np.float64)
        with np.errstate(over="ignore", invalid="ignore"):
            for _ in self._sums(range(0, self._info.size, BLOCK_ELEMENTS), total.__getitem__):
                pass
        self._sum = total
        self._waiting = []

    def write(self, result: Array) -> None:
        """Fill a flat array with the mean. A large tensor is shared among threads, because all sites wait."""
        starts = range(0, self._info.size, BLOCK_ELEMENTS)
        count = min(_THREADS, len(starts) // _BLOCKS_WORTH_A_THREAD)
        if count < 2:
            self._write(starts, result)
            return
        parts = (starts[len(starts) * n // count : len(starts) * (n + 1) // count] for n in range(count))
        with ThreadPoolExecutor(count) as threads:
            list(threads.map(self._write, parts, repeat(result)))

    def _write(self, starts: range, result: Array) -> None:
        """Write the blocks that begin at `starts`."""
        block = np.empty(min(BLOCK_ELEMENTS, self._info.size))
        with np.errstate(over="ignore", invalid="ignore"):
            for place, total in self._sums(starts, lambda place: block[: place.stop - place.start]):
                mean = np.divide(total, self._total_weight, out=block[: len(total)])
                if self._bounds:
                    low, high = self._bounds
                    mean = round_within(mean, low[place], high[place])
                result[place] = mean

    def _sums(self, starts: range, target_for: Callable[[slice], Array]) -> Iterator[tuple[slice, Array]]:
        """Yield the sum with the waiting tensors added, a block at a time.

        `target_for` returns the array that a block is written to.
        """
        size = self._info.size
        scratch = np.empty(min(BLOCK_ELEMENTS, size))
        updates = [(tensor.blocks(first=starts.start), weight) for tensor, weight in self._waiting]
        for start in starts:
            place = slice(start, min(start + BLOCK_ELEMENTS, size))
            scaled = scratch[: place.stop - start]
            target = target_for(place)
            total: Array = _ZERO if self._sum is None else self._sum[place]
            for blocks, weight in updates:
                scaled[:] = next(blocks)[1]
                scaled *= weight
                total = np.add(total, scaled, out=target)
            yield place, total


def round_within(mean: Array, low: Array, high: Array) -> Array:
    """Round a mean to the type of `low` and `high`, without leaving the range between them."""
    with np.errstate(invalid="ignore"):
        return np.where(mean >= high, high, np.clip(np.rint(mean).astype(low.dtype), low, high))
