"""Turns what a learner's `table()` returns into columns of numbers and columns of text."""

import datetime
import numbers
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from decimal import Decimal
from typing import Any, Self

import numpy as np

from fedkeel import limits
from fedkeel.tables.names import BadTable, column_key
from fedkeel.tensors.dtypes import Array

MISSING_CODE = -1
_SECOND = np.timedelta64(1, "s")


@dataclass(frozen=True)
class Numbers:
    """A column of floats, with NaN where one is missing. A time counts in seconds since 1970."""

    name: str
    values: Array
    had_infinities: bool = False
    """Whether infinite values were turned into missing ones."""

    def present(self) -> Array:
        is_missing = np.isnan(self.values)
        return self.values[~is_missing] if is_missing.any() else self.values

    def take(self, rows: Array) -> Self:
        return replace(self, values=self.values[rows])


@dataclass(frozen=True)
class Text:
    """A column of text. Each row has its place in `categories`, or MISSING_CODE."""

    name: str
    codes: Array
    categories: list[str]

    def counts(self) -> dict[str, int]:
        counts = np.bincount(self.codes[self.codes != MISSING_CODE], minlength=len(self.categories))
        return dict(zip(self.categories, counts.tolist(), strict=True))

    def take(self, rows: Array) -> Self:
        return replace(self, codes=self.codes[rows])


@dataclass(frozen=True)
class Table:
    """A site's rows. The columns are in the site's own order, under their `column_key`."""

    rows: int
    columns: Mapping[str, Numbers | Text]

    def numbers(self, key: str) -> Numbers:
        column = self.column(key)
        if isinstance(column, Text):
            raise BadTable(
                f"the column {column.name!r} is text here, and numbers in this run; "
                "check the site's config.missing and config.decimal"
            )
        return column

    def text(self, key: str) -> Text:
        column = self.column(key)
        if isinstance(column, Text):
            return column
        if len(column.present()):
            raise BadTable(
                f"the column {column.name!r} is numbers here, and text in this run; "
                "list it in the site's config.textColumns"
            )
        return Text(column.name, np.full(self.rows, MISSING_CODE), [])

    def take(self, rows: Array) -> "Table":
        """Return the rows that this mask selects."""
        return Table(int(rows.sum()), {key: column.take(rows) for key, column in self.columns.items()})

    def column(self, key: str) -> Numbers | Text:
        if key not in self.columns:
            raise BadTable(
                f"the run uses the column {key!r}, which is absent or not allowed here; "
                "check the site's config.rename, and columns in its site.yaml"
            )
        return self.columns[key]


def to_table(source: Any, method: str, is_wanted: Callable[[str], bool]) -> Table:
    """Convert a data frame or a mapping, which the learner's `method` has returned.

    `is_wanted` gets each column's key. The other columns are not looked at.
    """
    names = list(source if isinstance(source, Mapping) else getattr(source, "columns", ()))
    if not names:
        raise BadTable(
            f"{method} returned a {type(source).__name__} with no columns; "
            "return a data frame, or a dict of column name -> values"
        )
    wanted = _by_key([name for name in names if is_wanted(column_key(str(name)))], method)
    columns = {key: _to_column(str(name).strip(), source[name]) for key, name in wanted.items()}
    rows = _length(str(names[0]), source[names[0]])
    for name in wanted.values():
        if len(source[name]) != rows:
            raise BadTable(
                f"{method} returned columns of different lengths, such as {names[0]!r} and {name!r}; "
                "give every column a value for each row, with None where it is missing"
            )
    return Table(rows, columns)


def category_name(value: Any) -> str:
    """Return a value as text. 1.0 and 1 get the same name, because a missing value turns 1 into 1.0."""
    if isinstance(value, float | np.floating) and float(value).is_integer():
        return str(int(value))
    if isinstance(value, bytes):
        return value.decode(errors="replace")
    return str(value)


def _by_key(names: list[Any], method: str) -> dict[str, Any]:
    if len(names) > limits.MAX_COLUMNS:
        raise BadTable(
            f"the table has {len(names):,} columns, and the limit is {limits.MAX_COLUMNS:,}; "
            "choose some in spec.statistics.columns"
        )
    found: dict[str, Any] = {}
    for name in names:
        key = column_key(str(name))
        if not 0 < len(key) <= limits.MAX_COLUMN_NAME_CHARS:
            raise BadTable(
                f"{method} returned a column whose name has {len(key)} characters; "
                f"use 1 to {limits.MAX_COLUMN_NAME_CHARS}"
            )
        if key in found:
            raise BadTable(f"the columns {found[key]!r} and {name!r} count as the same; rename one")
        found[key] = name
    return found


def _length(name: str, values: Any) -> int:
    if isinstance(values, str) or not hasattr(values, "__len__") or getattr(values, "ndim", 1) != 1:
        raise BadTable(f"the column {name!r} is not one value for each row; make it a list or a 1-D array")
    return len(values)


def _to_column(name: str, values: Any) -> Numbers | Text:
    rows = _length(name, values)
    is_categorical = str(getattr(values, "dtype", "")) == "category"
    if is_categorical or not hasattr(values, "__array__"):
        # numpy would turn a list of text and NaN into the text "nan".
        array = np.fromiter(values, object, rows)
    else:
        array = np.asarray(values)
    is_missing = np.ma.getmaskarray(values) if isinstance(values, np.ma.MaskedArray) else np.zeros(rows, bool)
    if array.dtype.kind in "biufmM":
        return _numbers(name, array, is_missing)
    if hasattr(values, "isna"):
        is_missing = np.asarray(values.isna())
    return _from_objects(name, array, is_missing, is_categorical=is_categorical)


def _numbers(name: str, array: Array, is_missing: Array) -> Numbers:
    if array.dtype.kind == "M":
        array = array - np.datetime64(0, "s")
    if array.dtype.kind == "m":
        array = array / _SECOND
    values = array.astype(np.float64, copy=False)
    is_infinite = np.isinf(values) & ~is_missing
    if is_infinite.any() or is_missing.any():
        values = np.where(is_infinite | is_missing, np.nan, values)
    return Numbers(name, values, had_infinities=bool(is_infinite.any()))


def _from_objects(name: str, array: Array, is_missing: Array, *, is_categorical: bool) -> Numbers | Text:
    """Convert each different value once. The column is text unless all of them are numbers or times."""
    places: dict[Any, int] = {}
    values = array.astype(object)
    values[is_missing] = None
    try:
        found = [places.setdefault(value, len(places)) for value in values.tolist()]
    except TypeError:
        raise BadTable(f"the column {name!r} holds lists or the like; give each row one value") from None
    place_of_row = np.array(found, np.int64)
    as_numbers = [_as_number(value) for value in places]
    is_text = None in as_numbers or is_categorical
    if not is_text or all(map(_is_missing, places)):
        return _numbers(name, np.array(as_numbers, np.float64)[place_of_row], is_missing)
    codes: dict[str, int] = {}
    code_of_place = np.full(len(places), MISSING_CODE)
    for value, place in places.items():
        if not _is_missing(value):
            code_of_place[place] = codes.setdefault(category_name(value), len(codes))
    return Text(name, code_of_place[place_of_row], list(codes))


def _is_missing(value: Any) -> bool:
    # NaN and NaT differ from themselves. pandas's NA cannot be compared at all.
    return value is None or type(value).__name__ == "NAType" or bool(value != value)


def _as_number(value: Any) -> float | None:
    if _is_missing(value):
        return np.nan
    match value:
        case numbers.Real() | Decimal() | np.bool_():
            return float(value)
        case datetime.datetime():
            return (value if value.tzinfo else value.replace(tzinfo=datetime.UTC)).timestamp()
        case datetime.date():
            return datetime.datetime.combine(value, datetime.time(), datetime.UTC).timestamp()
        case datetime.timedelta():
            return value.total_seconds()
    return None
