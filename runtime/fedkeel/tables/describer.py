"""A site's answers to the questions about its table. `workflows/statistics` asks them.

The site applies its own `minCount` to every answer. It adds zeros to a sum for whatever it withholds, and
raises a flag in another sum, so that the totals tell which figures are incomplete.

    topic        the question gives          the sums are
    rows         nothing                     the number of rows
    sites        columns                     1 for each column whose values the site gives out
    variety      columns                     the numbers of different values, and of those that it may name
    split        columns, groups             how many of those names have each next digit in their hash
    hashes       columns, groups             the names' hashes and sizes
    spelling     columns, groups, sizes      the names' bytes
    moments      columns, centres            counts, and the offsets from the centres and their squares
    below        columns, thresholds         how many blurred values lie below each threshold
    counts       columns, edges, categories  the counts of bins, of categories and of missing values
"""

from collections.abc import Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedkeel.spec.statistics import Statistics
from fedkeel.status.history import Record
from fedkeel.tables.blurring import Blurred
from fedkeel.tables.figures import (
    Figures,
    Histogram,
    NumberFigures,
    SiteFigures,
    TextFigures,
    quantile_ranks,
    quantiles_from,
    released,
)
from fedkeel.tables.hashed_names import HashedNames, add_hashes, spell, split
from fedkeel.tables.names import BadTable
from fedkeel.tables.survey import variety_of
from fedkeel.tables.table import Table, Text
from fedkeel.tensors.dtypes import Array, Model

_LARGEST_VALUE = 1e140
"""The squares of such values still have a sum in float64."""
FLAGGED = ("count", "missing", "categories")
"""The figures for which the sums say how many sites have withheld them."""
_ALL_OF_NUMBERS = ["count", "missing", "mean", "std", "quantiles", "histogram"]
_ALL_OF_TEXT = ["count", "missing", "categories"]


@dataclass(frozen=True)
class Answer:
    """What a site sends for one question."""

    sums: Model
    figures: Record | None = None


class Describer:
    """Answers questions about one table. `allowed` has the keys of the only columns that it may describe."""

    def __init__(self, table: Table, settings: Statistics, allowed: Set[str] | None) -> None:
        self._table = table
        self._settings = settings
        self._min_count = settings.min_count
        self._allowed = allowed
        self._blurred: dict[str, Blurred] = {}
        self._hashed: dict[str, HashedNames] = {}

    def answer(self, question: Mapping[str, Any]) -> Answer:
        match question["topic"]:
            case "rows":
                rows = released(self._table.rows, self._min_count)
                return Answer({"rows": np.array([rows or 0], np.int64)})
            case "sites":
                return Answer(
                    {"sites": np.array(list(map(self._gives_values, question["columns"])), np.int64)}
                )
            case "variety":
                return self._variety(question["columns"])
            case "split":
                return Answer(split(self._names(question["columns"]), question["groups"]))
            case "hashes":
                return Answer(add_hashes(self._names(question["columns"]), question["groups"]))
            case "spelling":
                return Answer(spell(self._names(question["columns"]), question["groups"], question["sizes"]))
            case "moments":
                return self._moments(question["columns"], question["centres"])
            case "below":
                return self._below(question["columns"], question["thresholds"])
            case "counts":
                return self._counts(question["columns"], question["edges"], question["categories"])
        raise BadTable("this site's fedkeel is too old for the question; upgrade it")

    def _is_open(self, key: str) -> bool:
        """Whether the site gives out anything about this column."""
        is_allowed = self._allowed is None or key in self._allowed
        return is_allowed and released(self._table.rows, self._min_count) is not None

    def _values(self, key: str) -> Array:
        """Return the column's values, or none if they are withheld."""
        if not self._is_open(key):
            return np.empty(0)
        values = self._table.numbers(key).present()
        return values if len(values) >= self._min_count else np.empty(0)

    def _blurred_values(self, key: str) -> Blurred:
        if key not in self._blurred:
            self._blurred[key] = Blurred.of(self._values(key), self._min_count)
        return self._blurred[key]

    def _category_counts(self, key: str) -> dict[str, int] | None:
        """Return the counts of all of the column's categories, or None if none of them may leave."""
        if not self._is_open(key):
            return None
        column = self._table.text(key)
        return None if variety_of(column, self._settings.max_categories) == "many" else column.counts()

    def _names(self, keys: Sequence[str]) -> list[HashedNames]:
        """Return, for each column, the categories that are common enough to be named."""
        for key in keys:
            if key not in self._hashed:
                counts = self._category_counts(key) or {}
                self._hashed[key] = HashedNames(name for name in counts if counts[name] >= self._min_count)
        return [self._hashed[key] for key in keys]

    def _gives_values(self, key: str) -> bool:
        if not self._is_open(key):
            return False
        column = self._table.column(key)
        count = sum(column.counts().values()) if isinstance(column, Text) else len(column.present())
        return count >= self._min_count

    def _variety(self, keys: Sequence[str]) -> Answer:
        different = [sum(map(bool, (self._category_counts(key) or {}).values())) for key in keys]
        names = list(map(len, self._names(keys)))
        return Answer({"different": np.array(different, np.int64), "names": np.array(names, np.int64)})

    def _moments(self, keys: Sequence[str], centres: Array) -> Answer:
        counts = np.zeros(len(keys), np.int64)
        offsets = np.zeros(len(keys))
        squares = np.zeros(len(keys))
        for place, key in enumerate(keys):
            values = np.subtract(self._values(key), centres[place], dtype=np.float64)
            if np.abs(values).max(initial=0) > _LARGEST_VALUE:
                raise BadTable(
                    f"the column {key!r} has values beyond {_LARGEST_VALUE:g}; "
                    "if they mark missing values, list them in the site's config.missing"
                )
            counts[place] = len(values)
            offsets[place] = values.sum()
            squares[place] = np.square(values).sum()
        blurred = [self._blurred_values(key) for key in keys]
        return Answer(
            {
                "counts": counts,
                "offsets": offsets,
                "squares": squares,
                "ranked": np.array([column.count for column in blurred], np.int64),
                "rank errors": np.array([column.rank_error for column in blurred], np.int64),
            }
        )

    def _below(self, keys: Sequence[str], thresholds: Array) -> Answer:
        counts = [
            self._blurred_values(key).count_below(row) for key, row in zip(keys, thresholds, strict=True)
        ]
        return Answer({"below": np.array(counts, np.int64)})

    def _counts(
        self, keys: Sequence[str], edges: Array, categories: Mapping[str, list[str] | None]
    ) -> Answer:
        """Describe each column. `categories` has the columns of text, with None for identifiers."""
        figures: dict[str, Figures] = {}
        cells: list[int | None] = []
        for key, column_edges in zip(keys, edges, strict=True):
            numbers = self._number_figures(key, column_edges)
            figures[key] = numbers
            cells += numbers.histogram.counts if numbers.histogram else [None] * (len(column_edges) - 1)
        for key, names in categories.items():
            text = self._text_figures(key, names)
            figures[key] = text
            cells += [(text.categories or {}).get(name) for name in names or ()]
        rows = released(self._table.rows, self._min_count)
        columns = figures.values()
        sums: dict[str, Sequence[int | None]] = {
            "rows": [rows or 0],
            "counts": [column.count or 0 for column in columns],
            # The total of these, less that of the counts, is the number of missing values. That way no
            # site has to send a small number of them.
            "rows counted": [column.missing if column.count is None else rows for column in columns],
            "cells": cells,
            "cells withheld": [cell is None for cell in cells],
            "count withheld": [column.count is None for column in columns],
            "missing withheld": [column.count is None and column.missing is None for column in columns],
            "categories withheld": ["categories" in column.withheld for column in columns],
        }
        arrays = {name: np.array([value or 0 for value in values], np.int64) for name, values in sums.items()}
        return Answer(arrays, SiteFigures(min_count=self._min_count, rows=rows, columns=figures))

    def _number_figures(self, key: str, edges: Array) -> NumberFigures:
        if not self._is_open(key):
            return NumberFigures(withheld=_ALL_OF_NUMBERS)
        values = self._table.numbers(key).present()
        count = released(len(values), self._min_count)
        missing = released(self._table.rows - len(values), self._min_count)
        withheld = ["missing"] if missing is None else []
        if count is None:
            hidden = [name for name in _ALL_OF_NUMBERS if name != "missing" or missing is None]
            return NumberFigures(missing=missing, withheld=hidden)
        blurred = self._blurred_values(key)
        quantiles = None
        if blurred.count:
            at_ranks = blurred.at_ranks(np.array(quantile_ranks(count)))
            quantiles = quantiles_from(at_ranks, count, self._min_count)
        if count and (quantiles is None or None in quantiles.values()):
            withheld.append("quantiles")
        in_bins, _ = np.histogram(values, [-np.inf, *edges[1:-1], np.inf])
        counts = [released(in_bin, self._min_count) for in_bin in in_bins.tolist()]
        if None in counts:
            withheld.append("histogram")
        return NumberFigures(
            count=count,
            missing=missing,
            mean=float(values.mean()) if count else None,
            std=float((values - values.mean()).std(ddof=1)) if count > 1 else None,
            quantiles=quantiles,
            quantile_error=blurred.rank_error / count if blurred.count else None,
            histogram=Histogram(edges=edges.tolist(), counts=counts),
            withheld=withheld,
        )

    def _text_figures(self, key: str, names: Sequence[str] | None) -> TextFigures:
        if not self._is_open(key):
            return TextFigures(withheld=_ALL_OF_TEXT)
        present = sum(self._table.text(key).counts().values())
        count = released(present, self._min_count)
        missing = released(self._table.rows - present, self._min_count)
        counts = self._category_counts(key)
        categories = None
        if names is not None and counts is not None and count is not None:
            categories = {name: released(counts.get(name, 0), self._min_count) for name in names}
        is_whole = categories is not None and sum(filter(None, categories.values())) == present
        hidden = {"count": count is None, "missing": missing is None, "categories": not is_whole}
        withheld = [name for name, is_hidden in hidden.items() if is_hidden]
        return TextFigures(count=count, missing=missing, categories=categories, withheld=withheld)
