"""FedAvg (McMahan et al., https://arxiv.org/abs/1602.05629): x = sum(w_i * x_i) / sum(w_i).

Sums are made in float64. Integers and booleans get the nearest whole value, ties to even.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import repeat

import numpy as np

from fedkeel.tensors.dtypes import Array, Bytes, is_float
from fedkeel.tensors.layout import TensorInfo
from fedkeel.tensors.stored import BLOCK_ELEMENTS, StoredTensor

_ZERO = np.zeros(())
_THREADS = min(4, os.cpu_count() or 1)
_BLOCKS_WORTH_A_THREAD = 32


class WeightedMean:
    def __init__(
        self, info: TensorInfo, memory: Callable[[int], Bytes] = lambda nbytes: np.empty(nbytes, np.uint8)
    ) -> None:
        self._info = info
        self._memory = memory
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

    def absorb(self) -> None:
        total = self._memory(8 * self._info.size).view(np.float64) if self._sum is None else self._sum
        with np.errstate(over="ignore", invalid="ignore"):
            for _ in self._sums(range(0, self._info.size, BLOCK_ELEMENTS), total.__getitem__):
                pass
        self._sum, self._waiting = total, []

    def write(self, result: Array) -> None:
        """The sites wait meanwhile, so a large tensor is shared among threads."""
        starts = range(0, self._info.size, BLOCK_ELEMENTS)
        count = min(_THREADS, len(starts) // _BLOCKS_WORTH_A_THREAD)
        if count < 2:
            self._write(starts, result)
            return
        parts = (starts[len(starts) * n // count : len(starts) * (n + 1) // count] for n in range(count))
        with ThreadPoolExecutor(count) as threads:
            list(threads.map(self._write, parts, repeat(result)))

    def _write(self, starts: range, result: Array) -> None:
        """Unless updates were absorbed, only one block of the sum exists at a time."""
        block, bounds = np.empty(min(BLOCK_ELEMENTS, self._info.size)), self._bounds
        with np.errstate(over="ignore", invalid="ignore"):
            for place, total in self._sums(starts, lambda place: block[: place.stop - place.start]):
                mean = np.divide(total, self._total_weight, out=block[: len(total)])
                result[place] = round_within(mean, bounds[0][place], bounds[1][place]) if bounds else mean

    def _sums(self, starts: range, room_for: Callable[[slice], Array]) -> Iterator[tuple[slice, Array]]:
        """Yield the sum with the waiting updates in it, a block at a time."""
        size = self._info.size
        scratch = np.empty(min(BLOCK_ELEMENTS, size))
        updates = [(tensor.blocks(first=starts.start), weight) for tensor, weight in self._waiting]
        for start in starts:
            place = slice(start, min(start + BLOCK_ELEMENTS, size))
            scaled, room = scratch[: place.stop - start], room_for(place)
            total: Array = _ZERO if self._sum is None else self._sum[place]
            for blocks, weight in updates:
                scaled[:] = next(blocks)[1]
                scaled *= weight
                total = np.add(total, scaled, out=room)
            yield place, total


def round_within(mean: Array, low: Array, high: Array) -> Array:
    """The nearest values of the bounds' type that lie between them."""
    with np.errstate(invalid="ignore"):
        return np.where(mean >= high, high, np.clip(np.rint(mean).astype(low.dtype), low, high))
