"""Turns a file's columns into arrays.

A column's type follows from all of its cells, by rules that are the same at every site. DuckDB's own guess
is not used: it comes from a sample, reads a column of F as false, and picks an order for 01/02/2024.
"""

import re
import unicodedata
from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedkeel.learning.table_settings import Settings

_NUMBER = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|(?a:inf|infinity|nan))", re.IGNORECASE)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]|$)")
_BOOLEANS = {"true": 1.0, "false": 0.0}


class CellReader:
    """Reads cells by one site's settings."""

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        thousands = re.escape(settings.thousands or "")
        self._grouped = re.compile(
            rf"[-+]?[1-9]\d?\d?({thousands}\d\d\d)+({re.escape(settings.decimal)}\d*)?"
        )
        # A comma becomes a point, and a point becomes something that no number has.
        self._to_point = str.maketrans(",.", ".,") if settings.decimal == "," else {}
        self.marks = {"", *map(_tidy, settings.missing)}
        """The texts that stand for a missing value."""
        with_points = [mark.replace(settings.decimal, ".") for mark in self.marks]
        self._numeric_marks = [float(mark) for mark in with_points if _NUMBER.fullmatch(mark)]
        self._date_marks = [time for time in map(self._seconds, self.marks) if time is not None]

    def number_in(self, cell: str) -> str:
        """Return SQL for a text's number, which is NaN for a missing value and NULL for any other text.

        DuckDB converts plain numbers much faster than `texts` would.
        """
        if re.fullmatch(r"(%\w)+", self._settings.date_format or ""):
            # With a format such as %Y%m%d, what looks like a number may be a date.
            return "NULL::DOUBLE"
        # DuckDB would read the age band 18_25 as 1825, and +-1 as -1.
        is_plain = f"NOT contains({cell}, '_') AND NOT prefix({cell}, '+-')"
        digits = cell
        if self._settings.decimal == ",":
            is_plain += f" AND NOT contains({cell}, '.')"
            digits = f"replace({cell}, ',', '.')"
        marks = ", ".join("'" + mark.replace("'", "''") + "'" for mark in self.marks)
        return f"""coalesce(
            CASE WHEN {is_plain} THEN try_cast({digits} AS DOUBLE) END,
            CASE WHEN {cell} IS NULL OR trim({cell}) IN ({marks}) THEN 'nan'::DOUBLE END
        )"""

    def numbers(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """Return DuckDB's numbers as float64, with NaN for a null or a mark."""
        # A mark such as 99.9 is another number in float32.
        return _without_marks(values, np.array(self._numeric_marks, values.dtype))

    def times(self, seconds: NDArray[Any]) -> NDArray[np.float64]:
        """Return times in seconds, with NaN for a null or a mark such as 1900-01-01."""
        return _without_marks(seconds, np.array(self._date_marks))

    def texts(self, cells: NDArray[Any], *, is_text: bool) -> NDArray[Any]:
        """Return DuckDB's texts as numbers if all are dates, all numbers or all booleans. Else as text."""
        places: dict[str, int] = {}
        codes = np.array([places.setdefault(cell, len(places)) for cell in np.ma.filled(cells, "")], np.intp)
        distinct = [self._unless_missing(_tidy(cell)) for cell in places]
        if is_text:
            return np.array(distinct, object)[codes]
        if (values := _parse_all(distinct, self._seconds)) is not None:
            return self.times(values)[codes]
        for parse in (self._number, _boolean):
            if (values := _parse_all(distinct, parse)) is not None:
                return values[codes]
        return np.array(distinct, object)[codes]

    def _unless_missing(self, cell: str) -> str | None:
        if cell in self.marks or (self._numeric_marks and self._number(cell) in self._numeric_marks):
            return None
        return cell

    def _number(self, cell: str) -> float | None:
        cell = cell.replace("\N{MINUS SIGN}", "-")
        if self._settings.thousands and self._grouped.fullmatch(cell):
            cell = cell.replace(self._settings.thousands, "")
        cell = cell.translate(self._to_point)
        return float(cell) if _NUMBER.fullmatch(cell) else None

    def _seconds(self, cell: str) -> float | None:
        time = self._time(cell)
        if time is None:
            return None
        return time.replace(tzinfo=time.tzinfo or UTC).timestamp()

    def _time(self, cell: str) -> datetime | None:
        if date_format := self._settings.date_format:
            with suppress(ValueError):
                time = datetime.strptime(cell, date_format)
                # With %Y%m%d, strptime would also take the number 123456.
                if not cell.isdigit() or time.strftime(date_format) == cell:
                    return time
        if _ISO_DATE.match(cell):
            with suppress(ValueError):
                return datetime.fromisoformat(cell)
        return None


def _tidy(cell: str) -> str:
    """Remove the differences that nobody sees: spaces at the ends, kinds of space, and how é is stored."""
    if not cell.isascii():
        cell = re.sub("[\u00a0\u2009\u202f]", " ", unicodedata.normalize("NFC", cell))
    return cell.strip()


def _parse_all(
    cells: Sequence[str | None], parse: Callable[[str], float | None]
) -> NDArray[np.float64] | None:
    """Return the cells' values, or None if `parse` has none for some cell."""
    values = []
    for cell in cells:
        value = np.nan if cell is None else parse(cell)
        if value is None:
            return None
        values.append(value)
    return np.array(values, np.float64)


def _boolean(cell: str) -> float | None:
    return _BOOLEANS.get(cell.lower())


def _without_marks(values: NDArray[Any], marks: NDArray[Any]) -> NDArray[np.float64]:
    numbers: NDArray[np.float64] = np.ma.getdata(values).astype(np.float64, copy=False)
    numbers[np.ma.getmaskarray(values) | np.isin(numbers, marks)] = np.nan
    return numbers
