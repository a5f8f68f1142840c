"""Durable files in a folder, through the few operations that an object store has too."""

import errno
import os
import uuid
from collections.abc import Callable
from pathlib import Path

_NO_HARD_LINKS = (errno.EPERM, errno.ENOTSUP, errno.EOPNOTSUPP, errno.ENOSYS)


class Folder:
    """Names have the form `kind/file`. Reading creates nothing, so a read-only mount works."""

    def __init__(self, root: Path) -> None:
        self.root = root

    def path(self, name: str) -> Path:
        return self.root / name

    def names(self, kind: str) -> list[str]:
        folder = self.path(kind)
        return sorted(f"{kind}/{file.name}" for file in folder.iterdir()) if folder.exists() else []

    def put(self, name: str, write: Callable[[Path], object]) -> None:
        """Make or replace a file, whole or not at all."""
        self._place(name, write, Path.replace)

    def create(self, name: str, content: bytes) -> None:
        """Make a file, or raise FileExistsError if another writer was first."""
        self._place(name, lambda draft: draft.write_bytes(content), _link_if_absent)

    def delete(self, name: str) -> None:
        self.path(name).unlink(missing_ok=True)

    def _place(
        self, name: str, write: Callable[[Path], object], finish: Callable[[Path, Path], object]
    ) -> None:
        target = self.path(name)
        if not target.parent.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            _sync(target.parent.parent)
        # The draft starts with the target's name, so that whatever prunes such files prunes a crash's drafts.
        draft = target.with_name(f"{target.name}.{uuid.uuid4().hex[:8]}.draft")
        try:
            write(draft)
            _sync(draft)
            finish(draft, target)
        finally:
            draft.unlink(missing_ok=True)
        _sync(target.parent)


def try_link(source: Path, target: Path) -> bool:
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
        # Claim the name, then fill it. A crash in between leaves an empty file, which readers see as damage.
        target.touch(exist_ok=False)
        draft.replace(target)


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
