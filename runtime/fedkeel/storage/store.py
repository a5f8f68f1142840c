"""Where commits are kept: a folder, or a prefix of an object store."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from fedkeel.spec.storage import BUCKET_SCHEMES
from fedkeel.storage.bucket import Bucket
from fedkeel.storage.folder import Folder

_NAME_PREFIXES = {
    "commits": r"\d{8,}\.json",
    "models": r"\d{8,}-[0-9a-f]{12}\b",
    "setups": r"[0-9a-f]{24}\.json",
    "seals": r"\d{8,}-\d{4,}\.json",
    "enrolments": r"[-a-z0-9]+\.\d+\.",
}
"""For each folder, the pattern that the names of a run's files begin with."""
FOLDERS = tuple(_NAME_PREFIXES)
"""The folders that a run has in its store. `models` holds the files of all artefacts."""


class Store(Protocol):
    """Stores files, each of which is written atomically.

    A name has the form `folder/file`, with a folder from FOLDERS. Reading a missing file raises
    FileNotFoundError.
    """

    @property
    def root(self) -> Path | str: ...

    def scan(self, folder: str) -> Iterator[str]:
        """Yield the names in one folder in any order, without holding them all."""

    def names(self, folder: str) -> list[str]:
        """Return the names in one folder, sorted."""

    def exists(self, name: str) -> bool: ...

    def read(self, name: str) -> bytes: ...

    def read_each(self, names: Iterable[str]) -> Iterator[bytes | None]:
        """Yield each file's content in turn, or None for a missing file. Only a few are held at a time."""

    def stream(self, name: str) -> tuple[int, Iterator[bytes]]:
        """Return a file's size, and its content in pieces of about a megabyte."""

    def local(self, name: str) -> AbstractContextManager[Path]:
        """Give a local path from which the file can be read. It is valid only inside the `with` block."""

    def put(self, name: str, write: Callable[[Path], object]) -> None:
        """Make or replace a file, whole or not at all."""

    def create(self, name: str, content: bytes) -> None:
        """Make a file, or raise FileExistsError if another writer was first."""

    def delete(self, name: str) -> None: ...

    def sync_folder(self, folder: str) -> None:
        """Sync the folder's entries to disk. An earlier process may have crashed before it synced them."""


def is_run_file(name: str) -> bool:
    """Say whether this is a name that fedkeel writes, which includes temporary `.draft` files.

    Erasing a run leaves all other files alone.
    """
    folder, _, file = name.partition("/")
    return bool(re.match(_NAME_PREFIXES[folder], file))


def open_store(location: Path | str, scratch: Path) -> Store:
    if isinstance(location, str) and location.startswith(BUCKET_SCHEMES):
        return Bucket(location, scratch)
    return Folder(Path(location))
