"""Reads a CSV file's cells as text, with one call to DuckDB, which works out the dialect.

The rest of this module only checks DuckDB's result. A file with ragged rows comes back as one column, or
without its first rows. And the columns' names leave the site, so they must not be a patient's cells.
"""

import re
import tempfile
from io import TextIOWrapper
from itertools import filterfalse, islice
from pathlib import Path
from typing import IO

import duckdb

from fedkeel.learning.table_settings import Settings
from fedkeel.tables.names import BadTable, column_key

_VALUE = re.compile(r"[\W_]*\d(?:[\W\d_]|(?<=\d)[eT][-+]?\d|(?<=\d)Z$)*|true|false", re.IGNORECASE)
"""A number, a date or a time in any notation, or a boolean."""
_EMPTY_ROW = re.compile(r'(?:[\s,;|\ufeff]|"")*+')
_FIRST_ROWS = 100
_MAX_TITLE_LINES = 5
_RAGGED = (
    "remove any other table or note, put quotes round cells that contain the separator, close every quote, "
    "or set config.separator"
)


def read_csv(
    database: duckdb.DuckDBPyConnection, file: IO[bytes], settings: Settings, scratch: Path
) -> tuple[list[str], duckdb.DuckDBPyRelation]:
    """Return the columns' names, and the rows below them. A column with no name has an empty one."""
    # DuckDB reads a nameless copy in UTF-8, because it needs an extension for Windows-1252. The copy
    # lacks the empty rows, which need not have as many separators as the others.
    try:
        with (
            TextIOWrapper(file, settings.encoding) as text,
            tempfile.TemporaryFile("w+", encoding="utf-8", dir=scratch) as copy,
        ):
            copy.writelines(filterfalse(_EMPTY_ROW.fullmatch, text))
            copy.seek(0)
            separator, skipped = _load_cells(database, f"/dev/fd/{copy.fileno()}", settings)
            copy.seek(0)
            title = list(islice(copy, skipped))
    except UnicodeError:
        raise _wrong_encoding(settings) from None
    except OSError as error:
        raise BadTable(f"it cannot be copied to {scratch} ({error.strerror}); make room there") from None
    first = database.sql(f"FROM cells LIMIT {_FIRST_ROWS}").fetchall()
    rows = [[(cell or "").strip() for cell in row] for row in first]
    if not any(map(any, rows)):
        raise BadTable("it is empty; export it again")
    # This is how the byte-order mark of UTF-8 looks in the Western encodings.
    if [*title, rows[0][0]][0].startswith("\xef\xbb\xbf"):
        raise _wrong_encoding(settings)
    if _is_ragged(rows, title, separator):
        raise BadTable(f"its rows do not all have the same number of cells; {_RAGGED}")
    names, rows_above = (
        _given_header(rows, settings.header) if settings.header else _own_header(rows, settings)
    )
    if title and not rows_above:
        raise BadTable(f"its first lines do not have the same number of cells as the others; {_RAGGED}")
    return names, database.sql(f"FROM cells WHERE rowid >= {rows_above}")


def _is_ragged(rows: list[list[str]], title: list[str], separator: str) -> bool:
    """Whether DuckDB has found no separator, or has passed over lines that are more than a title."""
    if len(rows[0]) == 1:
        cells = [cell for (cell,) in rows]
        return any(re.search(r"[,;\t|]", cell) for cell in [*title, *cells]) or all(
            " " in cell for cell in cells
        )
    nearly_a_row = max(len(rows[0]) - 1, 3)
    return len(title) > _MAX_TITLE_LINES or any(len(line.split(separator)) >= nearly_a_row for line in title)


def _wrong_encoding(settings: Settings) -> BadTable:
    return BadTable(
        f"it is not text in the encoding {settings.encoding}; set config.encoding. "
        'Excel writes windows-1252 for "CSV", utf-8 for "CSV UTF-8" and utf-16 for "Unicode Text"'
    )


def _load_cells(database: duckdb.DuckDBPyConnection, path: str, settings: Settings) -> tuple[str, int]:
    """Fill the table `cells`. Return the separator, and how many lines were taken for a title."""
    # Left to itself, DuckDB would take "#N/A" for a comment, and an apostrophe for a quote.
    options = {"header": False, "all_varchar": True, "comment": "", "quote": '"', "escape": '"'}
    options["decimal_separator"] = settings.decimal
    if settings.separator:
        options["delim"] = settings.separator
    arguments = ", ".join(f"{name} = ${name}" for name in options)
    query = f"CREATE TEMPORARY TABLE cells AS FROM read_csv($path, {arguments})"
    try:
        database.execute(query, {"path": path, **options})
        dialect = f"SELECT Delimiter, SkipRows FROM sniff_csv($path, {arguments})"
        ((separator, skipped),) = database.execute(dialect, {"path": path, **options}).fetchall()
        return separator, skipped
    except duckdb.InvalidInputException as error:
        line = re.search(r"CSV Error on Line: (\d+)", str(error))
        where = f"line {line[1]}" if line else "some line"
        raise BadTable(f"{where} does not have the same number of cells as the others; {_RAGGED}") from None


def _own_header(rows: list[list[str]], settings: Settings) -> tuple[list[str], int]:
    """Return the file's own names, and how many rows come before the data."""
    # A spreadsheet pads a title with empty cells, so DuckDB takes it for a row.
    filled = [sum(map(bool, row)) for row in rows]
    place = next(place for place, count in enumerate(filled) if 2 * count > max(filled))
    if _has_a_value(rows[place]) or set(filter(None, rows[place])) & set(settings.missing):
        raise BadTable(
            "it has values where the columns' names should be; list the names in config.header. "
            "If the file has names, give every row the same number of cells, or set config.separator"
        )
    if place + 1 == len(rows):
        raise BadTable("it has no rows below its header; export it again")
    if not any(map(_has_a_value, rows[place + 1 :])):
        raise BadTable(
            "it holds only text, so its names cannot be told from data; list them in config.header, "
            "or set config.separator"
        )
    return rows[place], place + 1


def _given_header(rows: list[list[str]], names: list[str]) -> tuple[list[str], int]:
    """The file may have the same names, in any order."""
    for place, row in enumerate(rows):
        is_header = sorted(column_key(cell) for cell in row if cell) == sorted(map(column_key, names))
        if is_header and all(2 * sum(map(bool, above)) <= len(names) for above in rows[:place]):
            return row, place + 1
    first = rows[0]
    if len(names) > len(first):
        raise BadTable(
            f"config.header has {len(names)} names, but the rows have {len(first)} cells; "
            "list one name for each column, or set config.separator"
        )
    if not _has_a_value(first) and any(map(_has_a_value, rows)):
        raise BadTable(
            "it begins with a title, or with other names than config.header has; "
            "remove the title, or remove config.header and use config.rename to change names"
        )
    if any(any(row[len(names) :]) for row in rows):
        raise BadTable(
            "its rows have more cells than config.header has names; add names, or set config.separator"
        )
    return names + [""] * (len(first) - len(names)), 0


def _has_a_value(row: list[str]) -> bool:
    return any(map(_VALUE.fullmatch, row))
