"""A ready learner that reads a site's CSV or Parquet file, so that a study on tables needs no code.

`table_settings` checks the config, and `table_files` opens a file. `table_csv` reads a CSV file's cells,
`table_names` names the columns, and `table_cells` turns text into numbers.
"""

import zlib
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

import numpy as np

from fedkeel.api import Learner, Site
from fedkeel.learning.table_settings import Settings, read_settings
from fedkeel.tables.names import BadTable

if TYPE_CHECKING:
    from numpy.typing import NDArray

__all__ = ["build"]

_Table = dict[str, "NDArray[Any]"]


def build(site: Site) -> Learner:
    """Return a learner whose `table()` and `test_table()` read the files that `site.config` names.

    A table is a dict of column name -> array. Numbers, booleans and times are float64, with NaN for a missing
    value. Text is an array of objects, each a str or None.
    """
    return _TableLearner(site)


class _TableLearner(Learner):
    """Reads a table whenever it is asked for one, and keeps only rows that it has not handed over yet."""

    def __init__(self, site: Site) -> None:
        self._site = site
        self._held_out: _Table | None = None

    def table(self) -> _Table:
        settings = read_settings(self._site.config)
        table = self._read("file", settings.file, settings)
        if settings.test_fraction is None:
            return table
        is_held_out = _draw_test_rows(table, settings.test_fraction, self._site)
        self._held_out = {name: values[is_held_out] for name, values in table.items()}
        # Each whole column is let go of as soon as it has been split.
        return {name: table.pop(name)[~is_held_out] for name in list(table)}

    def test_table(self) -> _Table | None:
        settings = read_settings(self._site.config)
        if settings.test_file is not None:
            return self._read("testFile", settings.test_file, settings)
        if settings.test_fraction is not None and self._held_out is None:
            self.table()
        held_out = self._held_out
        self._held_out = None
        return held_out

    def _read(self, setting: str, path: str, settings: Settings) -> _Table:
        if find_spec("duckdb") is None:
            raise BadTable(f"reading {path} needs duckdb: install fedkeel with the extra tables")
        from fedkeel.learning.table_files import read_table

        return read_table(setting, path, settings, self._site.cache_dir)


def _draw_test_rows(table: _Table, fraction: float, site: Site) -> "NDArray[np.bool_]":
    """Mark the rows to hold out. The choice depends only on the seed, the site's name and the row count."""
    rows = len(next(iter(table.values())))
    count = round(rows * fraction)
    if not 0 < count < rows:
        purpose = "testing" if count == 0 else "training"
        raise BadTable(
            f"config.testFraction {fraction} leaves no row of {site.config['file']} for {purpose}; change it"
        )
    generator = np.random.default_rng(zlib.crc32(f"{site.seed} {site.name}".encode()))
    return generator.permutation(rows) < count
