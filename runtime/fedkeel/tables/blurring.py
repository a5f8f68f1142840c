"""Hides a column's single values, while its quantiles stay nearly as they are.

The sorted values are cut into groups of at least `minCount` rows, and every row takes its group's median. The
lowest and the highest group take their innermost value, so the extremes are gone. This is known as
microaggregation. The groups do not depend on what the site is asked. So no choice of questions about ranks
can reveal more than the blurred values.
"""

from dataclasses import dataclass
from typing import Self

import numpy as np

from fedkeel.tensors.dtypes import Array

_FEWEST_ROWS = 3
"""With fewer rows, every value is the minimum or the maximum."""


@dataclass(frozen=True)
class Blurred:
    """A column's blurred values. It has none if there were too few to hide."""

    values: Array
    """Each group's value, in ascending order."""
    starts: Array
    """The rank of each group's first row, and then the number of rows."""
    rank_error: int = 0
    """The most places by which a row is away from the row whose value it has taken."""

    @classmethod
    def of(cls, values: Array, min_count: int) -> Self:
        count = len(values)
        if count < max(min_count, _FEWEST_ROWS):
            return cls(np.empty(0), np.zeros(1, np.int64))
        groups = count // min_count
        starts = np.arange(groups + 1) * count // groups
        firsts = starts[:-1]
        lasts = starts[1:] - 1
        margin = min(_margin(min_count), (count - 1) // 2)
        chosen = np.clip((firsts + lasts) // 2, margin, count - 1 - margin)
        rank_error = max((chosen - firsts).max(), (lasts - chosen).max())
        return cls(np.sort(values)[chosen].astype(np.float64), starts, int(rank_error))

    @property
    def count(self) -> int:
        return int(self.starts[-1])

    def count_below(self, thresholds: Array) -> Array:
        return self.starts[np.searchsorted(self.values, thresholds)]

    def at_ranks(self, ranks: Array) -> Array:
        return self.values[np.searchsorted(self.starts, ranks, side="right") - 1]


def is_in_a_tail(level: float, count: int, min_count: int) -> bool:
    """Whether so few rows lie beyond this quantile that blurring has hidden it. The median never is."""
    return level != 0.5 and min(level, 1 - level) * (count - 1) < _margin(min_count) - 1e-9


def _margin(min_count: int) -> int:
    """How many rows at each end give their value to no group."""
    return max(min_count - 1, 1)
