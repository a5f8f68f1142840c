"""k-means in one dimension, with no randomness.

Once the values are sorted, a cluster is a run of them, and its mean comes from two prefix sums. So a step
of Lloyd's algorithm costs a binary search per cluster, whatever the number of values.
"""

import heapq

import numpy as np

from fedkeel.codec.pipeline import peak_exponent
from fedkeel.tensors.dtypes import Array

_MAX_STEPS = 100


def fit_levels(values: Array, count: int, *, pin_zero: bool = False) -> Array:
    """Return at most `count` sorted levels. With `pin_zero`, one of them is exactly 0."""
    runs = _Runs(values)
    cuts = runs.bisect(count)
    for _ in range(_MAX_STEPS):
        levels = runs.means(cuts)
        if pin_zero:
            levels[np.abs(levels).argmin()] = 0
        moved = runs.cuts_between(levels)
        if np.array_equal(moved, cuts):
            break
        cuts = moved
    return levels


class _Runs:
    def __init__(self, values: Array) -> None:
        self._sorted = np.sort(values)
        self._exponent = peak_exponent(self._sorted[[0, -1]])
        self._sums = np.zeros(len(values) + 1)
        np.ldexp(self._sorted, -self._exponent, out=self._sums[1:])
        np.cumsum(self._sums, out=self._sums)

    def means(self, cuts: Array) -> Array:
        with np.errstate(over="ignore"):
            means = np.ldexp(np.diff(self._sums[cuts]) / np.diff(cuts), self._exponent)
        # Clipping undoes the sums' rounding for a run of equal values.
        clipped: Array = np.clip(means, self._sorted[cuts[:-1]], self._sorted[cuts[1:] - 1])
        return clipped.astype(self._sorted.dtype)

    def cuts_between(self, levels: Array) -> Array:
        # Halfway between neighbouring floats may round up, and would then empty the upper run.
        borders = np.minimum(levels[:-1] / 2 + levels[1:] / 2, np.nextafter(levels[1:], levels[:-1]))
        return np.unique([0, *np.searchsorted(self._sorted, borders, "right"), len(self._sorted)])

    def bisect(self, count: int) -> Array:
        """Split at its mean the run where that gains most, until there are `count` runs."""
        cuts = [0, len(self._sorted)]
        offers = self._offer(*cuts)
        while offers and len(cuts) <= count:
            _, start, cut, end = heapq.heappop(offers)
            cuts.append(cut)
            for offer in (*self._offer(start, cut), *self._offer(cut, end)):
                heapq.heappush(offers, offer)
        return np.sort(cuts)

    def _offer(self, start: int, end: int) -> list[tuple[float, int, int, int]]:
        run, sums = self._sorted[start:end], self._sums
        if run[0] == run[-1]:
            return []
        mean = self.means(np.array([start, end]))[0]
        cut = start + int(np.searchsorted(run, mean, "left" if mean == run[-1] else "right"))
        below, above = cut - start, end - cut
        distance = (sums[end] - sums[cut]) / above - (sums[cut] - sums[start]) / below
        return [(-(distance**2) * below * above / len(run), start, cut, end)]
