"""Splits a CSV file into cells, with DuckDB.

DuckDB works out the separator. It is not left to choose anything else, because it would pass over the rows
above a ragged one, take "#N/A" for a comment, and take an apostrophe for a quote.
"""

import re
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from io import TextIOWrapper
from pathlib import Path
from typing import IO, Any, TypeVar

import duckdb
from numpy.typing import NDArray

from fedkeel.learning.table_names import row_name
from fedkeel.learning.table_settings import Settings
from fedkeel.tables.names import BadTable

_T = TypeVar("_T")
_SAMPLE_CHARACTERS = 1 << 16
_LAST_ROW = "\ue000\ue001"
"""A row added at the end. If it is lost, an open quote has swallowed rows, of which DuckDB says nothing."""
_DIALECT = (
    """header = false, quote = '"', escape = '"', comment = '', null_padding = true, parallel = false"""
)


class Grid:
    """A CSV file's rows, as the texts c0, c1 and so on. A short row ends in NULLs."""

    def __init__(
        self, database: duckdb.DuckDBPyConnection, file: IO[str], separator: str, width: int
    ) -> None:
        self._database = database
        self._file = file
        self._separator = separator
        self.cells = [f"c{place}" for place in range(width)]

    def first_rows(self, count: int) -> list[list[str]]:
        """Return the first rows' cells, without the spaces round them."""
        rows = self._query(self.cells, count, lambda result: result.fetchall())
        return [[(cell or "").strip() for cell in row] for row in rows if row[0] != _LAST_ROW]

    def select(self, expressions: list[str]) -> list[NDArray[Any]]:
        """Return each expression's values for all rows. Each call reads the file anew."""
        arrays = self._query([*expressions, f"c0 = '{_LAST_ROW}'"], "ALL", lambda result: result.fetchnumpy())
        *columns, is_last_row = arrays.values()
        if not is_last_row[-1]:
            raise BadTable(f"{row_name(len(is_last_row) - 1)} has a quote that is never closed; mend it")
        return [column[:-1] for column in columns]

    def _query(
        self, expressions: list[str], limit: int | str, fetch: Callable[[duckdb.DuckDBPyConnection], _T]
    ) -> _T:
        selected = ", ".join(f"{expression} AS e{place}" for place, expression in enumerate(expressions))
        types = ", ".join(f"{cell}: 'VARCHAR'" for cell in self.cells)
        # No unquoted cell can be a line break. With that as the mark for NULL, empty cells stay texts.
        query = f"""
            SELECT {selected} FROM read_csv(
                ?, {_DIALECT}, delim = ?, columns = {{{types}}}, auto_detect = false,
                nullstr = chr(10), allow_quoted_nulls = false, buffer_size = 4_000_000
            ) LIMIT {limit}
        """
        self._file.seek(0)
        try:
            return fetch(self._database.execute(query, [f"/dev/fd/{self._file.fileno()}", self._separator]))
        except duckdb.InvalidInputException as error:
            line = re.search(r"CSV Error on Line: (\d+)", str(error))
            where = f"line {line[1]}" if line else "a line"
            raise BadTable(
                f"{where} has too many cells or a stray quote; mend it, or set config.separator"
            ) from None


@contextmanager
def open_grid(
    database: duckdb.DuckDBPyConnection, file: IO[bytes], settings: Settings, scratch: Path
) -> Iterator[Grid]:
    """Read the file through a nameless copy in UTF-8, because DuckDB needs an extension for Windows-1252."""
    try:
        with (
            TextIOWrapper(file, settings.encoding) as text,
            tempfile.TemporaryFile("w", encoding="utf-8", dir=scratch) as copy,
        ):
            sample = _read_sample(text, settings)
            # What is in quotes says nothing of the columns, and the sample may end in the middle of it.
            outline = re.sub(r'"[^"]*"?', "x", sample)
            separator = settings.separator or _sniff_separator(database, outline, settings, scratch)
            copy.write(sample)
            shutil.copyfileobj(text, copy)
            copy.write(f"\n{_LAST_ROW}\n")
            copy.flush()
            width = 1 + max(line.count(separator) for line in outline.split("\n"))
            yield Grid(database, copy, separator, width)
    except UnicodeError:
        raise _wrong_encoding(settings) from None
    except OSError as error:
        raise BadTable(f"it cannot be copied to {scratch} ({error.strerror}); make room there") from None


def _read_sample(text: IO[str], settings: Settings) -> str:
    sample = "".join(text.readlines(_SAMPLE_CHARACTERS)).removeprefix("\ufeff")
    # The second is how the byte-order mark of UTF-8 looks in the Western encodings.
    if "\0" in sample or sample.startswith("\xef\xbb\xbf"):
        raise _wrong_encoding(settings)
    if not sample.strip():
        raise BadTable("it is empty; export it again")
    return sample


def _wrong_encoding(settings: Settings) -> BadTable:
    return BadTable(
        f"it is not text in the encoding {settings.encoding}; set config.encoding. "
        'Excel writes windows-1252 for "CSV", utf-8 for "CSV UTF-8" and utf-16 for "Unicode Text"'
    )


def _sniff_separator(
    database: duckdb.DuckDBPyConnection, sample: str, settings: Settings, scratch: Path
) -> str:
    # An empty row with more separators than the others would make DuckDB rule out that separator.
    sample = "".join(line for line in sample.splitlines(keepends=True) if re.search(r"\w", line)) or sample
    if settings.decimal == ",":
        # Otherwise DuckDB splits 1,5;2,5 at the commas, which gives more columns.
        sample = re.sub(r"(?<=\d),(?=\d)", ".", sample)
    with tempfile.TemporaryFile("w", encoding="utf-8", dir=scratch) as file:
        file.write(sample)
        file.seek(0)
        query = f"SELECT Delimiter FROM sniff_csv(?, {_DIALECT}, all_varchar = true)"
        try:
            return str(database.execute(query, [f"/dev/fd/{file.fileno()}"]).fetchall()[0][0])
        except duckdb.Error:
            raise BadTable("its separator cannot be worked out; set config.separator") from None
