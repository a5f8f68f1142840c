"""Reads a Parquet file. Its text is read by the same rules as a CSV file's, so both give the same table."""

from typing import IO, Any

import duckdb
from numpy.typing import NDArray

from fedkeel import notices
from fedkeel.learning.table_cells import CellReader
from fedkeel.learning.table_names import name_columns
from fedkeel.learning.table_settings import Settings
from fedkeel.tables.names import BadTable

_INTEGERS = {sign + size + "int" for sign in ("", "u") for size in ("tiny", "small", "big", "huge")}
_NUMBERS = {*_INTEGERS, "integer", "uinteger", "decimal", "double", "boolean"}
_NOT_CELLS = {"list", "array", "struct", "map", "union", "blob", "variant", "geometry"}


def read_parquet(
    database: duckdb.DuckDBPyConnection, file: IO[bytes], settings: Settings, path: str
) -> dict[str, NDArray[Any]]:
    """Read the file a column at a time, so that only one column is ever held twice."""
    rows = database.read_parquet(f"/dev/fd/{file.fileno()}")
    reader = CellReader(settings, path)
    table = {}
    # pandas saves a data frame's unnamed index under such a name.
    names = ["" if name.startswith("__index_level_") else name for name in rows.columns]
    for column in name_columns(names, settings, path):
        kind = rows.types[column.place].id
        cell = f"#{column.place + 1}"
        if kind in _NOT_CELLS:
            notices.give(f'{path}: column "{column.name}" is left out, because its type is {kind}')
        elif column.is_text and kind in ("float", "double"):
            # pandas saves whole numbers as floats once one is missing. Other sites have 3, not 3.0.
            text = rf"CASE WHEN NOT isnan({cell}) THEN regexp_replace({cell}::VARCHAR, '\.0$', '') END"
            table[column.name] = reader.texts(column.name, _fetch(rows, text), is_text=True)
        elif not column.is_text and kind in _NUMBERS:
            table[column.name] = reader.numbers(_fetch(rows, f"{cell}::DOUBLE"))
        elif not column.is_text and kind == "float":
            table[column.name] = reader.numbers(_fetch(rows, cell))
        elif not column.is_text and kind.startswith(("date", "timestamp")):
            table[column.name] = reader.times(_fetch(rows, f"epoch({cell})"))
        else:
            cells = _fetch(rows, f"{cell}::VARCHAR")
            table[column.name] = reader.texts(column.name, cells, is_text=column.is_text)
    if not any(len(values) for values in table.values()):
        raise BadTable("it has no rows of numbers or text; export it again")
    return table


def _fetch(rows: duckdb.DuckDBPyRelation, expression: str) -> NDArray[Any]:
    cells: NDArray[Any] = rows.project(f"{expression} AS cell").fetchnumpy()["cell"]
    return cells
