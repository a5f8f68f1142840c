"""Durable files in a folder, through the few operations that an object store has too."""

import contextlib
import errno
import os
import uuid
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS)
DRAFT = ".draft"
PIECE_BYTES = 2**20


class Folder:
    """A Store in a folder of a file system. Reading creates nothing, so a read-only mount works."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._synced: set[Path] = set()

    def path(self, name: str) -> Path:
        return self.root / name

    def scan(self, folder: str) -> Iterator[str]:
        if self.exists(folder):
            with os.scandir(self.path(folder)) as entries:
                yield from (f"{folder}/{entry.name}" for entry in entries)

    def names(self, folder: str) -> list[str]:
        return sorted(self.scan(folder))

    def exists(self, name: str) -> bool:
        # Avoid Path.exists(). From Python 3.14 it takes any error for absence, so a store could read as new.
        try:
            self.path(name).stat()
        except (FileNotFoundError, NotADirectoryError):
            return False
        return True

    def read(self, name: str) -> bytes:
        # Avoid a Path. It interns each file's name, so reading a long history would cost memory.
        with open(f"{self.root}/{name}", "rb") as file:  # noqa: PTH123
            return file.read()

    def read_each(self, names: Iterable[str]) -> Iterator[bytes | None]:
        for name in names:
            try:
                content = self.read(name)
            except FileNotFoundError:
                content = None
            yield content

    def stream(self, name: str) -> tuple[int, Iterator[bytes]]:
        def pieces() -> Iterator[bytes]:
            with self.path(name).open("rb") as file:
                while piece := file.read(PIECE_BYTES):
                    yield piece

        return self.path(name).stat().st_size, pieces()

    def local(self, name: str) -> contextlib.AbstractContextManager[Path]:
        return contextlib.nullcontext(self.path(name))

    def put(self, name: str, write: Callable[[Path], object]) -> None:
        self._place(name, write, Path.replace)

    def put_if_absent(self, name: str, write: Callable[[Path], object]) -> None:
        self._place(name, write, _link_if_absent)

    def create(self, name: str, content: bytes) -> None:
        self.put_if_absent(name, lambda draft: draft.write_bytes(content))

    def delete(self, name: str) -> None:
        self.path(name).unlink(missing_ok=True)

    def sync_folder(self, folder: str) -> None:
        """Sync the folder and every folder above it, so that the names in it survive a power cut."""
        innermost = self.path(folder)
        for path in (innermost, *innermost.parents):
            # Ignore errors. A folder above ours may be unreadable, or on a file system that cannot be synced.
            with contextlib.suppress(OSError):
                _sync(path)
        self._synced.add(innermost)

    def _place(
        self, name: str, write: Callable[[Path], object], finish: Callable[[Path, Path], object]
    ) -> None:
        """Write and sync a draft, and then have `finish` give it the target's name."""
        target = self.path(name)
        if target.parent not in self._synced or not target.parent.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            self.sync_folder(name.rpartition("/")[0])
        # A draft's name starts with its target's, so pruning such files also removes drafts left by a crash.
        draft = self.path(f"{name}.{uuid.uuid4().hex[:8]}{DRAFT}")
        try:
            write(draft)
            _sync(draft)
            finish(draft, target)
        finally:
            draft.unlink(missing_ok=True)
        _sync(target.parent)


def is_disk_full(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT)


def try_link(source: Path, target: Path) -> bool:
    """Make a hard link, and return whether that worked."""
    try:
        os.link(source, target)
    except OSError:
        return False
    return True


def _link_if_absent(draft: Path, target: Path) -> None:
    try:
        os.link(draft, target)
    except OSError as error:
        if error.errno not in _NO_HARD_LINKS:
            raise
        # Without hard links, claim the name and then fill it. A crash in between leaves an empty file, which
        # readers see as damage.
        target.touch(exist_ok=False)
        draft.replace(target)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
