"""Opens one of a site's files, and reads it as a table.

DuckDB never sees the user's path, in which it would expand `*` and `[`, and find URLs. It is given the
descriptor of a file that is already open.
"""

from pathlib import Path
from typing import Any

import duckdb
from numpy.typing import NDArray

from fedkeel.learning.table_csv import read_csv
from fedkeel.learning.table_grid import open_grid
from fedkeel.learning.table_parquet import read_parquet
from fedkeel.learning.table_settings import Settings
from fedkeel.tables.names import BadTable

_DUCKDB_CONFIG: dict[str, Any] = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    # This optimizer takes seconds to plan a query on a thousand columns.
    "disabled_optimizers": "common_subexpressions",
    "temp_directory": "",
    # Sites often share a machine, and a CSV file with line breaks in its cells cannot be read in parallel.
    "threads": 1,
}
_OTHER_FORMATS = {
    b"PK\x03\x04": "an Excel workbook or another zip archive",
    b"\xd0\xcf\x11\xe0": "an Excel workbook",
    b"\x1f\x8b": "compressed with gzip",
}


def read_table(setting: str, path: str, settings: Settings, scratch: Path) -> dict[str, NDArray[Any]]:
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


def _read(setting: str, path: str, settings: Settings, scratch: Path) -> dict[str, NDArray[Any]]:
    try:
        file = Path(path).open("rb")  # noqa: SIM115
    except OSError as error:
        raise BadTable(
            f"it cannot be opened ({error.strerror}); set config.{setting} to a file on this site. "
            f"A relative path starts at {Path.cwd()}"
        ) from None
    with file, duckdb.connect(config=_DUCKDB_CONFIG) as database:
        database.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
        start = file.peek(4)
        for signature, kind in _OTHER_FORMATS.items():
            if start.startswith(signature):
                raise BadTable(f"it is {kind}; save it as CSV or Parquet, and name that in config.{setting}")
        if start.startswith(b"PAR1"):
            return read_parquet(database, file, settings, path)
        with open_grid(database, file, settings, scratch) as grid:
            return read_csv(grid, settings, path)
