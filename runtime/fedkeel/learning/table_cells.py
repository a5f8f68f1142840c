"""Turns a file's columns into arrays.

A column's type follows from all of its cells, by rules that are the same at every site. DuckDB's own guess
is not used: it comes from a sample, reads a column of F as false, and picks an order for 01/02/2024.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedkeel import notices
from fedkeel.learning.table_settings import Settings

_NUMBER = re.compile(r"[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity|nan)", re.IGNORECASE | re.ASCII)
_ISO_DATE = re.compile(r"\d{4}-\d\d-\d\d([T ]|$)")
_NOTATIONS = {
    "date": re.compile(r"\d{1,4}[-./]\d{1,2}[-./](\d\d|\d{4})([T ].*)?"),
    "number": re.compile(r"[-+\u2212]?[\d.,' \u00a0\u202f]*\d([eE][-+]?\d+)?"),
}
_BOOLEANS = {"true": 1.0, "false": 0.0}
_SWAP_POINT_AND_COMMA = str.maketrans(".,", ",.")


class CellReader:
    """Reads cells by one site's settings."""

    def __init__(self, settings: Settings, path: str) -> None:
        self._settings = settings
        self._path = path
        self.marks = {"", *(mark.strip() for mark in settings.missing)}
        """The texts that stand for a missing value."""
        with_points = [mark.replace(settings.decimal, ".") for mark in self.marks]
        self._numeric_marks = [float(mark) for mark in with_points if _NUMBER.fullmatch(mark)]
        self.date_marks: list[float] = []
        """The marks that are dates, such as 1900-01-01, in seconds."""
        for mark in self.marks:
            with suppress(ValueError):
                self.date_marks.append(self._seconds(mark))

    def is_number_or_missing(self, cell: str) -> bool:
        return cell in self.marks or _NUMBER.fullmatch(self._with_point(cell)) is not None

    def numbers(self, values: NDArray[Any]) -> NDArray[np.float64]:
        """Return DuckDB's numbers as float64, with NaN for a null or a mark."""
        numbers: NDArray[np.float64] = np.ma.getdata(values).astype(np.float64, copy=False)
        numbers[np.ma.getmaskarray(values)] = np.nan
        # A mark such as 99.9 is another number in float32.
        with np.errstate(over="ignore"):
            marks = np.array(self._numeric_marks, values.dtype)
        numbers[np.isin(numbers, marks)] = np.nan
        return numbers

    def texts(self, name: str, cells: NDArray[Any], *, is_text: bool) -> NDArray[Any]:
        """Return DuckDB's texts as numbers if all are numbers, all booleans or all dates. Else as text."""
        places: dict[str, int] = {}
        codes = np.array([places.setdefault(c, len(places)) for c in np.ma.filled(cells, "")], np.intp)
        distinct = [self._cleaned(cell) for cell in places]
        if not is_text:
            for parse in (self._number, _boolean, self._seconds):
                with suppress(ValueError):
                    values = np.array([np.nan if cell is None else parse(cell) for cell in distinct])
                    if parse == self._seconds:
                        values[np.isin(values, self.date_marks)] = np.nan
                    return values[codes]
            self._notice_if_mostly_values(name, distinct, np.bincount(codes))
        return np.array(distinct, object)[codes]

    def _cleaned(self, cell: str) -> str | None:
        cell = cell.strip()
        if cell in self.marks:
            return None
        with_point = self._with_point(cell)
        if self._numeric_marks and _NUMBER.fullmatch(with_point) and float(with_point) in self._numeric_marks:
            return None
        return cell

    def _with_point(self, cell: str) -> str:
        return cell.translate(_SWAP_POINT_AND_COMMA) if self._settings.decimal == "," else cell

    def _number(self, cell: str) -> float:
        with_point = self._with_point(cell)
        if not _NUMBER.fullmatch(with_point):
            raise ValueError
        return float(with_point)

    def _seconds(self, cell: str) -> float:
        if _ISO_DATE.match(cell):
            with suppress(ValueError):
                return _seconds_since_1970(datetime.fromisoformat(cell))
        if self._settings.date_format is None:
            raise ValueError
        return _seconds_since_1970(datetime.strptime(cell, self._settings.date_format))

    def _notice_if_mostly_values(
        self, name: str, distinct: Sequence[str | None], counts: NDArray[Any]
    ) -> None:
        """Tell the user of a column that is text only because of a mark or a notation."""
        cells = [(cell, count) for cell, count in zip(distinct, counts, strict=True) if cell is not None]
        fixes = {
            "date": "set config.dateFormat or config.missing",
            "number": "list its marks for missing values in config.missing, or set config.decimal",
        }
        for kind, notation in _NOTATIONS.items():
            others = [count for cell, count in cells if not notation.fullmatch(cell)]
            alike = sum(count for _, count in cells) - sum(others)
            # A column may be nearly all marks, but it has few different ones.
            if alike > sum(others) or (alike > 0 and len(others) == 1):
                notices.give(
                    f'{self._path}: column "{name}" is read as text, because only some of its cells can be '
                    f"read as {kind}s; {fixes[kind]}. If it is text, list it in config.textColumns"
                )
                return


def _boolean(cell: str) -> float:
    if cell.lower() not in _BOOLEANS:
        raise ValueError
    return _BOOLEANS[cell.lower()]


def _seconds_since_1970(time: datetime) -> float:
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
