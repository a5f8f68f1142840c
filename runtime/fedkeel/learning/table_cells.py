"""Turns a file's columns into arrays.

A column's type follows from all of its cells, by rules that are the same at every site. DuckDB's own guess
is not used: it comes from a sample, reads a column of F as false, and picks an order for 01/02/2024.
"""

import re
import unicodedata
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedkeel import notices
from fedkeel.learning.table_settings import Settings

_NUMBER = re.compile(r"[-+]?((\d+(\.\d*)?|\.\d+)(e[-+]?\d+)?|(?a:inf|infinity|nan))", re.IGNORECASE)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]|$)")
_BOOLEANS = {"true": 1.0, "false": 0.0}
_LOOKS_LIKE = {
    "date": re.compile(r"(\d{1,4}[-./]\d\d?[-./]\d{1,4}|\d\d?[-. ]*[^\W\d]{3,9}[-. ]*\d{2,4})([T ].*)?"),
    "number": re.compile(r"[-+\u2212]?[\d.,'\u2019 ]*\d([eE][-+]?\d+)?"),
}
_SETTINGS_FOR = {"date": "config.dateFormat", "number": "config.decimal and config.thousands"}


class CellReader:
    """Reads cells by one site's settings."""

    def __init__(self, settings: Settings, path: str) -> None:
        self._settings = settings
        self._path = path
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

    def are_numbers(self, cells: Collection[str]) -> bool:
        """Whether a column that has only these cells is one of numbers."""
        present = set(cells) - self.marks
        if present and all(self._seconds(cell) is not None for cell in present):
            return False
        return all(self._number(cell) is not None for cell in present)

    def numbers(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """Return DuckDB's numbers as float64, with NaN for a null or a mark."""
        # A mark such as 99.9 is another number in float32.
        return _without_marks(values, np.array(self._numeric_marks, values.dtype))

    def times(self, seconds: NDArray[Any]) -> NDArray[np.float64]:
        """Return times in seconds, with NaN for a null or a mark such as 1900-01-01."""
        return _without_marks(seconds, np.array(self._date_marks))

    def texts(self, name: str, cells: NDArray[Any], *, is_text: bool) -> NDArray[Any]:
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
        self._notice_if_mostly_values(name, distinct, np.bincount(codes))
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

    def _notice_if_mostly_values(
        self, name: str, distinct: Sequence[str | None], counts: NDArray[Any]
    ) -> None:
        """Tell the user of a column that is text only because of a mark or a notation."""
        cells = [(cell, count) for cell, count in zip(distinct, counts, strict=True) if cell is not None]
        for kind, notation in _LOOKS_LIKE.items():
            others = [count for cell, count in cells if not notation.fullmatch(cell)]
            alike = sum(count for _, count in cells) - sum(others)
            # A column may be nearly all marks, but then it has hardly any other text.
            if alike > sum(others) or (alike > 0 and len(others) == 1):
                fix = f"check {_SETTINGS_FOR[kind]}"
                if others:
                    fix = "list its marks in config.missing, and remove any row of units or totals"
                notices.give(
                    f'{self._path}: column "{name}" is read as text, because not every cell can be read as '
                    f"a {kind}; {fix}. If it is text, list it in config.textColumns"
                )
                return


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
