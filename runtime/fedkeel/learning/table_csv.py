"""Makes a table of a CSV file's cells: it checks the rows against the header, and keeps the data.

Most cells are numbers, and DuckDB converts those much faster than Python would. So a column that begins with
numbers is fetched as numbers. Only if some later cell is not one is the file read again, for its text.
"""

from enum import IntEnum
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedkeel import notices
from fedkeel.learning.table_cells import CellReader
from fedkeel.learning.table_grid import Grid
from fedkeel.learning.table_names import Header, find_header, name_columns, row_name
from fedkeel.learning.table_settings import Settings
from fedkeel.tables.names import BadTable

_SAMPLE_ROWS = 1000


def read_csv(grid: Grid, settings: Settings, path: str) -> dict[str, NDArray[Any]]:
    """Return the table that a CSV file holds."""
    sample = grid.first_rows(_SAMPLE_ROWS)
    header = find_header(sample, settings)
    if len(header.names) > len(grid.cells):
        raise BadTable(
            f"config.header has {len(header.names)} names, but the rows have {len(grid.cells)} cells; "
            "list one name for each column, or set config.separator"
        )
    columns = name_columns(header.names, settings, path)
    reader = CellReader(settings, path)
    first_data = sample[header.rows_before_data :]
    numeric = {
        column
        for column in columns
        if not column.is_text and reader.are_numbers([row[column.place] for row in first_data])
    }
    expressions = []
    for column in columns:
        cell = grid.cells[column.place]
        expressions.append(_as_number(cell, settings, reader) if column in numeric else cell)
    shapes, *arrays = grid.select([_row_shape(grid, header), *expressions])
    is_data = _check_rows(shapes, header, settings, path)

    table = {}
    unfinished = []
    for column in columns:
        values = arrays.pop(0)[is_data]
        if column not in numeric:
            values = reader.texts(column.name, values, is_text=column.is_text)
        elif np.ma.is_masked(values):
            unfinished.append(column)
        else:
            values = reader.numbers(values)
        table[column.name] = values
    if unfinished:
        arrays = grid.select([grid.cells[column.place] for column in unfinished])
        for column in unfinished:
            table[column.name] = reader.texts(column.name, arrays.pop(0)[is_data], is_text=False)
    _notice_totals(table, path)
    return table


def _notice_totals(table: dict[str, NDArray[Any]], path: str) -> None:
    """Tell the user if the last row adds up the others. That may be chance, so the row stays."""
    last_row = [values for values in table.values() if values.dtype != object and np.isfinite(values[-1])]
    with np.errstate(all="ignore"):
        sums = [values for values in last_row if np.isclose(np.nansum(values[:-1]), values[-1], rtol=1e-4)]
    if any(np.count_nonzero(values[:-1] > 0) > 3 and not (values < 0).any() for values in sums):
        notices.give(f"{path}: the last row seems to hold totals, and is read as data; remove it")


def _as_number(cell: str, settings: Settings, reader: CellReader) -> str:
    """Return SQL for a cell's number. It is NaN for a missing value, and NULL for any other text."""
    # DuckDB would read the age band 18_25 as 1825, and +-1 as -1.
    is_plain = f"NOT contains({cell}, '_') AND NOT prefix({cell}, '+-')"
    digits = cell
    if settings.decimal == ",":
        is_plain += f" AND NOT contains({cell}, '.')"
        digits = f"replace({cell}, ',', '.')"
    marks = ", ".join(map(_literal, reader.marks))
    return f"""coalesce(
        CASE WHEN {is_plain} THEN try_cast({digits} AS DOUBLE) END,
        CASE WHEN {cell} IS NULL OR trim({cell}) IN ({marks}) THEN 'nan'::DOUBLE END
    )"""


class _Shape(IntEnum):
    """How a row fits the header."""

    FITS = 0
    NOT_DATA = 1
    """The row is empty, or is the header once more, as where two exports were joined."""
    LONG = 2
    ONE_CELL = 3
    SHORT = 4
    UNNAMED = 5
    """The row has a value in a column that lies between named ones, or before them."""


def _row_shape(grid: Grid, header: Header) -> str:
    """Return SQL for a row's `_Shape`."""
    width = len(header.names)
    cells = list(zip(grid.cells, header.names, strict=False))
    is_header = " AND ".join(f"trim({cell}) = {_literal(name)}" for cell, name in cells)
    conditions = {
        _Shape.NOT_DATA: f"({_are_empty(grid.cells)}) OR ({is_header})",
        _Shape.LONG: f"NOT ({_are_empty(grid.cells[width:])})",
        _Shape.ONE_CELL: "c1 IS NULL" if width > 2 else "false",
        _Shape.SHORT: f"{grid.cells[width - 1]} IS NULL",
        _Shape.UNNAMED: f"NOT ({_are_empty([cell for cell, name in cells if not name])})",
    }
    cases = " ".join(f"WHEN {condition} THEN {shape}" for shape, condition in conditions.items())
    return f"CASE {cases} ELSE {_Shape.FITS} END"


def _are_empty(cells: list[str]) -> str:
    return " AND ".join(rf"regexp_full_match(coalesce({cell}, ''), '[\s\pZ]*')" for cell in cells) or "true"


def _literal(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def _check_rows(shapes: NDArray[Any], header: Header, settings: Settings, path: str) -> NDArray[np.bool_]:
    """Refuse or tell of the rows that do not fit the header, and mark the rows that are data."""
    shapes[: header.rows_before_data] = _Shape.NOT_DATA
    first = {
        int(shape): row_name(place)
        for shape, place in zip(*np.unique(shapes, return_index=True), strict=True)
    }
    names = "the header" if settings.header is None else "config.header"
    if _Shape.LONG in first:
        raise BadTable(
            f"{first[_Shape.LONG]} has more cells than {names} has names; name every column, put quotes "
            "round cells that contain the separator, or set config.separator and config.decimal"
        )
    if _Shape.ONE_CELL in first:
        raise BadTable(f"{first[_Shape.ONE_CELL]} has only one cell; if it is a title or a note, remove it")
    if _Shape.SHORT in first:
        notices.give(
            f"{path}: some rows have fewer cells than {names} has names, so their last columns count as "
            f"missing; the first is {first[_Shape.SHORT]}"
        )
    if _Shape.UNNAMED in first:
        notices.give(f"{path}: a column that has no name is left out; to use it, name it in {names}")
    is_data: NDArray[np.bool_] = shapes != _Shape.NOT_DATA
    if not is_data.any():
        raise BadTable("it has no rows below its header; export it again")
    return is_data
