"""Opens one of a site's files, and reads it as a table.

DuckDB never sees the user's path, in which it would expand `*` and `[`, and find URLs. It is given the
descriptor of a file that is already open.
"""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
from numpy.typing import NDArray

from fedkeel import notices
from fedkeel.learning.table_cells import CellReader
from fedkeel.learning.table_csv import read_csv
from fedkeel.learning.table_names import Column, name_columns
from fedkeel.learning.table_settings import Settings
from fedkeel.tables.names import BadTable

_Table = dict[str, NDArray[Any]]
_DUCKDB_CONFIG: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    # This optimizer takes seconds to plan a query on a thousand columns.
    "disabled_optimizers": "common_subexpressions",
    "temp_directory": "",
    # Sites often share a machine.
    "threads": 1,
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "an Excel workbook or another zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed with gzip",
}
_INTEGERS = {sign + size + "int" for sign in ("", "u") for size in ("tiny", "small", "big", "huge")}
_NUMBERS = {*_INTEGERS, "integer", "uinteger", "decimal", "float", "double", "boolean"}
_TIMES = ("date", "timestamp")
_NOT_CELLS = {"list", "array", "struct", "map", "union", "blob", "variant", "geometry"}


def read_table(setting: str, path: str, settings: Settings, scratch: Path) -> _Table:
    """Read the file at `path`, which the config's key `setting` names. `scratch` is a writable folder."""
    try:
        return _read(setting, path, settings, scratch)
    except BadTable as error:
        problem = str(error)
    except duckdb.OutOfMemoryException:
        problem = "it does not fit in memory; give the site more"
    except duckdb.Error as error:
        problem = f"it is damaged, or is neither CSV nor Parquet ({type(error).__name__}); export it again"
    # The errors of DuckDB and of decoders quote the file. Raised out here, ours has none as its context.
    raise BadTable(f"{path}: {problem}")


def _read(setting: str, path: str, settings: Settings, scratch: Path) -> _Table:
    try:
        file = Path(path).open("rb")  # noqa: SIM115
    except OSError as error:
        raise BadTable(
            f"it cannot be opened ({error.strerror}); set config.{setting} to a file on this site. "
            f"A relative path starts at {Path.cwd()}"
        ) from None
    with file, duckdb.connect(config=_DUCKDB_CONFIG) as database:
        if not Path(f"/dev/fd/{file.fileno()}").exists():
            raise BadTable(
                "it is read by way of /dev/fd, which does not work here; mount this system's /proc"
            )
        database.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        start = file.peek(4)
        for signature, kind in _OTHER_FORMATS.items():
            if start.startswith(signature):
                raise BadTable(f"it is {kind}; save it as CSV or Parquet, and name that in config.{setting}")
        if start.startswith(b"PAR1"):
            rows = database.read_parquet(f"/dev/fd/{file.fileno()}")
            # pandas saves a data frame's unnamed index under such a name.
            names = ["" if name.startswith("__index_level_") else name for name in rows.columns]
        else:
            names, rows = read_csv(database, file, settings, scratch)
            _notice_unnamed(names, rows, path)
        columns = []
        for column in name_columns(names, settings, path):
            if (kind := rows.types[column.place].id) in _NOT_CELLS:
                notices.give(f'{path}: column "{column.name}" is left out, because its type is {kind}')
            else:
                columns.append(column)
        table = _values_of(columns, rows, CellReader(settings))
    if not any(len(values) for values in table.values()):
        raise BadTable("it has no rows of numbers or text; export it again")
    _notice_totals(table, path)
    _notice_footer(table, path)
    return table


def _values_of(columns: list[Column], rows: duckdb.DuckDBPyRelation, reader: CellReader) -> _Table:
    """Fetch the columns as numbers, and then as text those that are none."""
    kinds = [found.id for found in rows.types]
    table: _Table = {}
    numeric = [column for column in columns if not column.is_text]
    expressions = [_as_numbers(f"#{column.place + 1}", kinds[column.place], reader) for column in numeric]
    for column, values in zip(numeric, _fetch(rows, expressions), strict=True):
        kind = kinds[column.place]
        if kind.startswith(_TIMES):
            table[column.name] = reader.times(values)
        elif kind in _NUMBERS or not np.ma.is_masked(values):
            table[column.name] = reader.numbers(values)
    others = [column for column in columns if column.name not in table]
    expressions = [_as_text(f"#{column.place + 1}", kinds[column.place]) for column in others]
    for column, cells in zip(others, _fetch(rows, expressions), strict=True):
        table[column.name] = reader.texts(cells, is_text=column.is_text)
    return {column.name: table[column.name] for column in columns}


def _as_numbers(cell: str, kind: str, reader: CellReader) -> str:
    if kind.startswith(_TIMES):
        return f"epoch({cell})"
    if kind in _NUMBERS:
        return cell if kind == "float" else f"{cell}::DOUBLE"
    return reader.number_in(f"{cell}::VARCHAR")


def _as_text(cell: str, kind: str) -> str:
    if kind in ("float", "double"):
        # pandas saves whole numbers as floats once one is missing. Other sites have 3, not 3.0.
        return rf"CASE WHEN NOT isnan({cell}) THEN regexp_replace({cell}::VARCHAR, '\.0$', '') END"
    return f"{cell}::VARCHAR"


def _fetch(rows: duckdb.DuckDBPyRelation, expressions: list[str]) -> Iterator[NDArray[Any]]:
    if expressions:
        selected = ", ".join(f"{expression} AS e{place}" for place, expression in enumerate(expressions))
        yield from rows.project(selected).fetchnumpy().values()


def _notice_unnamed(names: list[str], rows: duckdb.DuckDBPyRelation, path: str) -> None:
    are_filled = [
        f"coalesce(trim(#{place + 1}) <> '', false)" for place, name in enumerate(names) if not name
    ]
    if any(map(np.any, _fetch(rows, are_filled))):
        notices.give(f"{path}: a column that has no name is left out; to use it, name it in the header")


def _notice_totals(table: _Table, path: str) -> None:
    """Tell the user if the last row adds up the others. That may be chance, so the row stays."""
    last_row = [values for values in table.values() if values.dtype != object and np.isfinite(values[-1])]
    with np.errstate(all="ignore"):
        sums = [values for values in last_row if np.isclose(np.nansum(values[:-1]), values[-1], rtol=1e-4)]
    if any(np.count_nonzero(values[:-1] > 0) > 3 and not (values < 0).any() for values in sums):
        notices.give(f"{path}: the last row seems to hold totals, and is read as data; remove it")


def _notice_footer(table: _Table, path: str) -> None:
    """Tell the user if the last row looks like a note that a spreadsheet has padded with empty cells."""
    first, *others = (values[-1] for values in table.values())
    if isinstance(first, str) and len(others) > 1 and all(cell is None or cell != cell for cell in others):
        notices.give(
            f"{path}: the last row has only one cell, and is read as data; if it is a note, remove it"
        )
