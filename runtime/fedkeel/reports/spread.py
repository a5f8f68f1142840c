"""The mean and the spread of one figure over the seeds."""

import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Spread:
    """A mean, and the sample standard deviation if there were several values."""

    mean: float
    deviation: float | None

    @classmethod
    def of(cls, values: Iterable[float | None]) -> Self | None:
        """Summarize the values that are not None. Return None if there are none."""
        known = [value for value in values if value is not None]
        if not known:
            return None
        if len(known) == 1:
            return cls(known[0], None)
        try:
            return cls(statistics.mean(known), statistics.stdev(known))
        except OverflowError:
            return cls(statistics.mean(known), math.inf)

    def __str__(self) -> str:
        mean = f"{self.mean:#.4g}".removesuffix(".")
        if self.deviation is None:
            return mean
        if "e" in mean or self.deviation == 0:
            return f"{mean} ± {self.deviation:.2g}"
        return f"{mean} ± {self.deviation:.{len(mean.partition('.')[2])}f}"
