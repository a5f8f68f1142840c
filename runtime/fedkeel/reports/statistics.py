"""What reports read from statistics.json, and how they write its figures.

A figure that is None was withheld, or is undefined, as is the deviation of a single value.
"""

import math
from typing import Literal

from fedkeel.status.history import Record

WITHHELD = "withheld"
_UNDEFINED = "n/a"
_DIGITS = 4


class Histogram(Record):
    """The first and the last bin also count everything beyond them."""

    edges: list[float]
    counts: list[int | None]


class Column(Record):
    """The figures of one column, at one site or overall."""

    type: Literal["numbers", "text"]
    count: int | None = None
    missing: int | None = None
    withheld: list[str] = []
    """The names of the figures that are wholly or partly withheld."""
    mean: float | None = None
    std: float | None = None
    quantiles: dict[str, float | None] | None = None
    histogram: Histogram | None = None
    categories: dict[str, int | None] | None = None

    def shown(self, figure: Literal["count", "missing", "mean", "std"]) -> str:
        value = getattr(self, figure)
        if value is None:
            return self.gap(figure)
        return f"{value:,}" if figure in ("count", "missing") else number(value, self.std)

    def gap(self, figure: str) -> str:
        """Return the word that stands for a figure which is None."""
        return WITHHELD if figure in self.withheld else _UNDEFINED

    def commonest(self) -> list[str]:
        """List the categories whose counts are known, with the largest first."""
        counts = {name: count for name, count in (self.categories or {}).items() if count}
        return sorted(counts, key=lambda name: -counts[name])


class Table(Record):
    """The figures of one site's table."""

    rows: int | None = None
    columns: dict[str, Column]

    def shown_rows(self) -> str:
        return WITHHELD if self.rows is None else f"{self.rows:,}"


class Statistics(Table):
    """The figures of all sites' rows together, and those of each site."""

    min_count: int | None = None
    notes: list[str] = []
    sites: dict[str, Table] = {}


def number(value: float, scale: float | None = None) -> str:
    """Write a number with enough digits to show differences of the size `scale`, even in a timestamp."""
    if value == 0 or not 1e-4 <= abs(value) < 1e16:
        return f"{value:.{_DIGITS}g}"
    size = min(abs(value), scale * 10) if scale else abs(value)
    decimals = min(12, max(0, _DIGITS - 1 - math.floor(math.log10(size))))
    text = f"{value:,.{decimals}f}"
    return text.rstrip("0").removesuffix(".") if decimals else text
