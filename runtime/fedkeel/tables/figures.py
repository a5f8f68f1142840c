"""What a site says about its own table. Unlike its sums, these values are not added up."""

import math
from typing import Annotated, Literal

from pydantic import Field

from fedkeel import limits
from fedkeel.status.history import Record
from fedkeel.tables.blurring import is_in_a_tail
from fedkeel.tensors.dtypes import Array

LEVELS = (0.05, 0.25, 0.5, 0.75, 0.95)
"""The quantiles that statistics give."""

_Name = Annotated[str, Field(max_length=limits.MAX_COLUMN_NAME_CHARS)]


class ColumnSurvey(Record):
    """What kind of column a site has. It holds none of the column's values."""

    name: _Name
    type: Literal["numbers", "text", "empty"]
    variety: Literal["few", "unique", "many"] = "few"
    """For text: `many` is more than `maxCategories` different values, and with `unique` few repeat."""
    slip: Literal["marks", "decimal comma", "dates", "infinities"] | None = None
    """What the column has that was probably not meant."""


class Survey(Record):
    """Which columns a site has, and what it allows. Secure aggregation does not hide this."""

    has_table: bool = True
    """False if the test table was asked for, and the site has none."""
    rows: int | None = None
    """None if the site has fewer than `min_count`."""
    min_count: int
    allowed: list[str] | None = None
    """The keys of the columns that the site's site.yaml allows, if it has such a list."""
    columns: list[ColumnSurvey] = []


class Histogram(Record):
    """Counts on shared bins. The first and the last bin also take whatever lies beyond them."""

    edges: list[float]
    counts: list[int | None]


class NumberFigures(Record):
    """A column of numbers in statistics.json. None stands for a figure that is withheld or undefined."""

    type: Literal["numbers"] = "numbers"
    count: int | None = None
    missing: int | None = None
    mean: float | None = None
    std: float | None = None
    quantiles: dict[str, float | None] | None = None
    quantile_error: float | None = None
    """The most by which blurring can have moved a quantile, as a share of the rows."""
    histogram: Histogram | None = None
    withheld: list[str] = []
    """The names of the figures that are wholly or partly withheld."""


class TextFigures(Record):
    """A column of text in statistics.json."""

    type: Literal["text"] = "text"
    count: int | None = None
    missing: int | None = None
    categories: dict[str, int | None] | None = None
    withheld: list[str] = []


Figures = NumberFigures | TextFigures


class SiteFigures(Record):
    """One site's part of statistics.json."""

    min_count: int
    rows: int | None
    columns: dict[str, Annotated[Figures, Field(discriminator="type")]]

    def withholds_count_of(self, column: str) -> bool:
        return column not in self.columns or self.columns[column].count is None


def released(count: int, min_count: int) -> int | None:
    """Return the count, or None if it is too small to be given out. A zero describes nobody."""
    return count if count == 0 or count >= min_count else None


def quantile_ranks(count: int) -> list[int]:
    """Return the two ranks between which each of LEVELS lies."""
    ranks = []
    for level in LEVELS:
        position = level * max(count - 1, 0)
        ranks += [math.floor(position), math.ceil(position)]
    return ranks


def quantiles_from(at_ranks: Array, count: int, min_count: int) -> dict[str, float | None]:
    """Interpolate between the values at `quantile_ranks`, as numpy and pandas do."""
    found: dict[str, float | None] = dict.fromkeys(map(str, LEVELS))
    for level, low, high in zip(LEVELS, at_ranks[::2], at_ranks[1::2], strict=True):
        if not is_in_a_tail(level, count, min_count):
            found[str(level)] = float(low + (high - low) * (level * (count - 1) % 1))
    return found
