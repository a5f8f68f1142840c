"""k-means in one dimension, with no randomness.

Once the values are sorted, a cluster is a run of neighbours, and its mean comes from two prefix sums. So a
step of Lloyd's algorithm costs a binary search per cluster, whatever the number of values.

Clusters are described by their cuts: the positions at which they start, followed by the number of values.
"""

import heapq
from typing import Literal, NamedTuple

import numpy as np

from fedkeel.codec.pipeline import peak_exponent
from fedkeel.tensors.dtypes import Array

_MAX_STEPS = 100


def fit_levels(values: Array, count: int, *, pin_zero: bool = False) -> Array:
    """Return at most `count` sorted levels. With `pin_zero`, one of them is exactly 0."""
    sorted_values = _SortedValues(values)
    cuts = sorted_values.bisect(count)
    for _ in range(_MAX_STEPS):
        levels = sorted_values.means(cuts)
        if pin_zero:
            levels[np.abs(levels).argmin()] = 0
        moved = sorted_values.cuts_between(levels)
        if np.array_equal(moved, cuts):
            break
        cuts = moved
    return levels


class _Split(NamedTuple):
    """A way to split the cluster from `start` to `end` at `cut`. The best split sorts first."""

    error_change: float
    """The change in the squared error, which is negative."""
    start: int
    cut: int
    end: int


class _SortedValues:
    """The values in order, with their prefix sums. The sums are scaled so that they cannot overflow."""

    def __init__(self, values: Array) -> None:
        self._sorted = np.sort(values)
        self._exponent = peak_exponent(self._sorted[[0, -1]])
        self._sums = np.zeros(len(values) + 1)
        np.ldexp(self._sorted, -self._exponent, out=self._sums[1:])
        np.cumsum(self._sums, out=self._sums)

    def means(self, cuts: Array) -> Array:
        with np.errstate(over="ignore"):
            means = np.ldexp(np.diff(self._sums[cuts]) / np.diff(cuts), self._exponent)
        # The sums are rounded. Clipping gives a cluster of equal values exactly that value as its mean.
        clipped: Array = np.clip(means, self._sorted[cuts[:-1]], self._sorted[cuts[1:] - 1])
        return clipped.astype(self._sorted.dtype)

    def cuts_between(self, levels: Array) -> Array:
        """Return the cuts that put each value with its nearest level. Empty clusters are dropped."""
        # The midpoint of two neighbouring floats may round up to the upper one, and would empty its cluster.
        borders = np.minimum(levels[:-1] / 2 + levels[1:] / 2, np.nextafter(levels[1:], levels[:-1]))
        return np.unique([0, *np.searchsorted(self._sorted, borders, "right"), len(self._sorted)])

    def bisect(self, count: int) -> Array:
        """Return the first cuts, for at most `count` clusters.

        It starts with one cluster, and keeps splitting the one whose split lowers the squared error most.
        """
        cuts = [0, len(self._sorted)]
        splits: list[_Split] = []
        self._push_split(splits, 0, len(self._sorted))
        while splits and len(cuts) <= count:
            best = heapq.heappop(splits)
            cuts.append(best.cut)
            self._push_split(splits, best.start, best.cut)
            self._push_split(splits, best.cut, best.end)
        return np.sort(cuts)

    def _push_split(self, heap: list[_Split], start: int, end: int) -> None:
        """Add the split of this cluster at its mean to the heap, unless all of its values are equal."""
        cluster = self._sorted[start:end]
        if cluster[0] == cluster[-1]:
            return
        mean = self.means(np.array([start, end]))[0]
        # A mean that has rounded to the largest value must still leave something above the cut.
        side: Literal["left", "right"] = "left" if mean == cluster[-1] else "right"
        cut = start + int(np.searchsorted(cluster, mean, side))
        below = cut - start
        above = end - cut
        sums = self._sums
        distance = (sums[end] - sums[cut]) / above - (sums[cut] - sums[start]) / below
        error_change = -(distance**2) * below * above / len(cluster)
        heapq.heappush(heap, _Split(error_change, start, cut, end))
