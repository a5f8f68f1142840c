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
        return _given_header(rows, [name.strip() for name in settings.header], settings)
    # A title fills at most half of the columns.
    widest = max(_filled(row) for row in rows)
    place = next(place for place, row in enumerate(rows) if _filled(row) > widest / 2)
    below = [row for row in rows[place + 1 :] if any(row)]
    if not below:
        raise BadTable("it has no rows below its header; export it again")
    if any(_VALUE.fullmatch(cell) for cell in rows[place]):
        raise BadTable(
            f"{row_name(place)} has numbers or dates where the columns' names should be; "
            "list the names in config.header. If the file has names, remove what is above them, "
            "or set config.separator or config.decimal"
        )
    if not _is_header(rows[place], below, settings):
        raise BadTable(
            f"{row_name(place)} cannot be told from data, as it has no name above a column of numbers; "
            "list the columns' names in config.header, or set config.separator"
        )
    return Header(_without_empty_end(rows[place]), place + 1)


def _given_header(rows: Sequence[Sequence[str]], names: list[str], settings: Settings) -> Header:
    """The file may have a row with the same names, in any order. Then the data begin below it."""
    keys = sorted(map(column_key, names))
    for place, row in enumerate(rows):
        cells = _without_empty_end(row)
        if sorted(map(column_key, cells)) == keys:
            if any(_filled(above) > len(names) / 2 for above in rows[:place]):
                raise BadTable(
                    f"{row_name(place)} is the header, and what is above it may be data; remove that"
                )
            return Header(cells, place + 1)
    first, *below = [row for row in rows if any(row)]
    has_our_names = any(cell and column_key(cell) in keys for cell in first)
    if not any(map(_VALUE.fullmatch, first)) and (has_our_names or _is_header(first, below, settings)):
        raise BadTable(
            "it begins with a title, or with other names than config.header has; "
            "remove the title, or remove config.header and use config.rename to change names"
        )
    return Header(names, 0)


def _is_header(row: Sequence[str], below: Sequence[Sequence[str]], settings: Settings) -> bool:
    """Weigh the words that stand above numbers against the cells that resemble those below them."""
    marks = _USUAL_MARKS | {mark.strip().lower() for mark in settings.missing}
    # Where exports were joined, the header comes again.
    others = [other for other in below if other != row]
    evidence = 0
    for name, column in zip(row, zip(*others, strict=True), strict=False):
        if not any(map(str.isalpha, name)) or name.lower() in marks:
            continue
        cells = [cell for cell in column if any(map(str.isalnum, cell)) and cell.lower() not in marks]
        texts = [cell for cell in cells if not _VALUE.fullmatch(cell)]
        if _without_digits(name) in map(_without_digits, texts):
            evidence -= 1
        elif len(texts) < len(cells) / 2:
            evidence += 1
    return evidence > 0


def _without_digits(cell: str) -> str:
    """Make identifiers such as P001 and P002 alike."""
    return re.sub(r"\d+", "0", cell)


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
