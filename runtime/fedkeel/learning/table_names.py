"""Finds a CSV file's header among its first rows, and applies the settings that name columns.

The columns' names leave the site. So a row is taken for the header only if there is evidence that it is
one, and no message quotes a name before then.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from fedkeel import notices
from fedkeel.learning.table_settings import Settings
from fedkeel.tables.names import BadTable, column_key

_VALUE = re.compile(r"[\W_]*\d(?:[\W\d_]|(?<=\d)[eT][-+]?\d|(?<=\d)Z$)*|true|false", re.IGNORECASE)
"""A number, a date or a time in any notation, or a boolean."""
_USUAL_MARKS = {"na", "n/a", "#n/a", "n.a.", "nan", "nd", "null", "none", "missing", "unknown", "inf", "-inf"}


@dataclass(frozen=True)
class Header:
    """The names of a CSV file's columns, and where its data begin."""

    names: list[str]
    """A column that has no name has an empty one here."""
    rows_before_data: int


def row_name(place: int) -> str:
    """Name the row at this place among a file's rows, for a message."""
    return f"row {place + 1} (not counting empty lines)"


def find_header(rows: Sequence[Sequence[str]], settings: Settings) -> Header:
    """Return the header of a file that begins with these rows, which are trimmed and of one length."""
    if not any(map(any, rows)):
        raise BadTable("it begins with nothing but empty rows; export it again")
    if settings.header is not None:
        return _given_header(rows, [name.strip() for name in settings.header])
    # A title fills at most half of the columns.
    widest = max(_filled(row) for row in rows)
    place = next(place for place, row in enumerate(rows) if _filled(row) > widest / 2)
    below = [row for row in rows[place + 1 :] if any(row)]
    if not below:
        raise BadTable("it has no rows below its header; export it again")
    if any(_VALUE.fullmatch(cell) for cell in rows[place]):
        raise BadTable(
            f"{row_name(place)} has numbers or dates where the columns' names should be; "
            "list the names in config.header"
        )
    if not any(
        _is_name_above_values(rows[place][i], column) for i, column in enumerate(zip(*below, strict=True))
    ):
        raise BadTable(
            f"{row_name(place)} cannot be told from data, as it has no name above a column of numbers; "
            "list the columns' names in config.header, or set config.separator"
        )
    return Header(_without_empty_end(rows[place]), place + 1)


def _given_header(rows: Sequence[Sequence[str]], names: list[str]) -> Header:
    """The file may have a row with the same names. Then the data begin below it."""
    keys = sorted(map(column_key, names))
    for place, row in enumerate(rows):
        cells = _without_empty_end(row)
        if sorted(map(column_key, cells)) == keys:
            return Header(cells, place + 1)
    first, *below = [row for row in rows if any(row)]
    named = [_is_name_above_values(first[i], column) for i, column in enumerate(zip(*below, strict=True))]
    if any(named) and not any(_VALUE.fullmatch(cell) for cell in first):
        raise BadTable(
            "it begins with a title or with other names than config.header has; "
            "remove config.header, and use config.rename to change names"
        )
    return Header(names, 0)


def _is_name_above_values(name: str, column: Sequence[str]) -> bool:
    if not any(map(str.isalpha, name)) or name.lower() in _USUAL_MARKS:
        return False
    cells = [cell for cell in column if any(map(str.isalnum, cell)) and cell.lower() not in _USUAL_MARKS]
    values = sum(1 for cell in cells if _VALUE.fullmatch(cell))
    return values > len(cells) / 2


def _filled(row: Sequence[str]) -> int:
    return sum(1 for cell in row if cell)


def _without_empty_end(row: Sequence[str]) -> list[str]:
    cells = list(row)
    while cells and not cells[-1]:
        cells.pop()
    return cells


@dataclass(frozen=True)
class Column:
    """One of a file's columns, as the settings want it."""

    place: int
    name: str
    is_text: bool
    """Whether `textColumns` lists it, by its old name or its new one."""


def name_columns(names: Sequence[str], settings: Settings, path: str) -> list[Column]:
    """Apply `rename` and `textColumns` to a file's names, and leave out the columns that have none."""
    new_names = {column_key(old): new.strip() for old, new in settings.rename.items()}
    text_keys = set(map(column_key, settings.text_columns))
    columns: dict[str, Column] = {}
    for place, old in enumerate(names):
        name = new_names.get(column_key(old), old.strip())
        key = column_key(name)
        if not name:
            continue
        if key in columns:
            first = columns[key].place
            fix = "change config.rename"
            if column_key(names[first]) == column_key(old):
                fix = "change one in config.header" if settings.header else "change one in the file"
            raise BadTable(f'columns {first + 1} and {place + 1} are both named "{name}"; {fix}')
        columns[key] = Column(place, name, is_text=key in text_keys or column_key(old) in text_keys)
    if not columns:
        raise BadTable("none of its columns has a name; change config.header or config.rename")
    known = {*columns, *map(column_key, names)}
    for old, new in settings.rename.items():
        if column_key(old) not in known and column_key(new) not in known:
            notices.give(f'{path} has no column "{old}", which config.rename names')
    for name in settings.text_columns:
        if column_key(name) not in known:
            notices.give(f'{path} has no column "{name}", which config.textColumns names')
    return list(columns.values())
