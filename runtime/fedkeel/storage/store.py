"""Where commits are kept: a folder, or a prefix of an object store."""

import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Protocol

from fedkeel.spec.storage import BUCKET_SCHEMES
from fedkeel.storage.bucket import Bucket
from fedkeel.storage.folder import Folder

_STARTS = {
    "commits": r"\d{8,}\.json",
    "models": r"\d{8,}-[0-9a-f]{12}\b",
    "setups": r"[0-9a-f]{24}\.json",
    "enrolments": r"[-a-z0-9]+\.\d+\.",
}
KINDS = tuple(_STARTS)
"""The folders that a run has in its store. `models` holds the files of all artefacts."""


class Store(Protocol):
    """A place for whole files.

    Names have the form `kind/file`, and a missing one raises FileNotFoundError.
    """

    @property
    def root(self) -> Path | str: ...

    def scan(self, kind: str) -> Iterator[str]:
        """Yield the names of one kind in any order, without holding them all."""

    def names(self, kind: str) -> list[str]:
        """The names of one kind, sorted."""

    def exists(self, name: str) -> bool: ...

    def read(self, name: str) -> bytes: ...

    def read_each(self, names: Iterable[str]) -> Iterator[bytes | None]:
        """Yield each file's content in turn, or None for a missing file. Only a few are held at a time."""

    def local(self, name: str) -> AbstractContextManager[Path]:
        """A file with this content, for as long as the context lasts."""

    def put(self, name: str, write: Callable[[Path], object]) -> None:
        """Make or replace a file, whole or not at all."""

    def create(self, name: str, content: bytes) -> None:
        """Make a file, or raise FileExistsError if another writer was first."""

    def delete(self, name: str) -> None: ...

    def settle(self, kind: str) -> None:
        """Make the names of a kind durable, since whoever made them may have died before doing so."""


def is_of_a_run(name: str) -> bool:
    """Whether a run would give a file this name, or give it to a draft."""
    kind, _, file = name.partition("/")
    return bool(re.match(_STARTS[kind], file))


def open_store(location: Path | str, scratch: Path) -> Store:
    if isinstance(location, str) and location.startswith(BUCKET_SCHEMES):
        return Bucket(location, scratch)
    return Folder(Path(location))
