"""The files that users take away. They are derived from the commits, and never read back."""

import io
import json
import os
import shutil
import tarfile
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import IO

from fedkeel.status.history import HistoryLine
from fedkeel.status.result_files import FAILURE, HISTORY, SPEC
from fedkeel.storage.folder import Folder, try_link
from fedkeel.storage.history import History
from fedkeel.storage.records import Artefact, CommitRecord
from fedkeel.storage.restoring import StoredRun, stored_setup
from fedkeel.storage.store import Store

STORE = "store"
"""The folder beside the result files that holds a local run's commits."""


def note_failure(folder: Path, message: str | None) -> None:
    """Write a run's failure to its folder, because no commit records it. None says that it has not failed."""
    if message is None:
        (folder / FAILURE).unlink(missing_ok=True)
    else:
        (folder / FAILURE).write_text(f"{message}\n", "utf-8", errors="replace")


class ResultFolder:
    """Keeps the files current during a run.

    Models are hard links into the store, which cost nothing per round. `history` covers the commits from
    before this aggregator started.
    """

    def __init__(self, store: Folder, folder: Path, history: History | None) -> None:
        self._store = store
        self._folder = folder
        self._draft = folder / ".result.draft"
        self._earlier_history = history
        self._newest_round = history.last_round if history else -1
        self._history_bytes: int | None = None
        """The size of the history's whole lines. It is None until the file has been written anew."""
        self._placed: dict[str, Artefact] = {}
        self._setup = ""

    def update(self, record: CommitRecord | None) -> None:
        """Bring the files up to this commit. Call it for every commit. After an OSError, call it again."""
        if self._history_bytes is None:
            self._history_bytes = self._rewrite_history()
        if record is None:
            return
        for name in record.result_files:
            self._update_file(name, record.source_of(name))
        if record.setup != self._setup:
            self._place(SPEC, lambda draft: draft.write_bytes(_spec_bytes(self._store, record)))
            self._setup = record.setup
        line = record.progress.last_finished
        if line and line.round > self._newest_round:
            self._history_bytes = self._append_to_history(line, self._history_bytes)
            self._newest_round = line.round

    def detach(self) -> None:
        """Turn the links into copies, so that overwriting a result cannot harm the store."""
        for name, artefact in self._placed.items():
            if artefact.file:
                self._copy(name, artefact.file, may_link=False)

    def _rewrite_history(self) -> int:
        def write(draft: Path) -> None:
            with draft.open("wb") as file:
                _write_lines(self._earlier_history.lines() if self._earlier_history else (), file)

        self._folder.mkdir(parents=True, exist_ok=True)
        self._draft.unlink(missing_ok=True)
        self._place(HISTORY, write)
        return (self._folder / HISTORY).stat().st_size

    def _append_to_history(self, line: HistoryLine, whole_bytes: int) -> int:
        with (self._folder / HISTORY).open("ab") as file:
            # Cut off any part of a line that a full disk has left.
            if file.tell() > whole_bytes:
                file.truncate(whole_bytes)
            return whole_bytes + _write_lines([line], file)

    def _update_file(self, name: str, artefact: Artefact | None) -> None:
        if artefact is None:
            (self._folder / name).unlink(missing_ok=True)
            self._placed.pop(name, None)
            return
        if self._placed.get(name) == artefact:
            return
        if (text := artefact.text) is not None:
            self._place(name, lambda draft: draft.write_bytes(text.encode()))
        else:
            self._copy(name, artefact.file, may_link=True)
        self._placed[name] = artefact

    def _copy(self, name: str, stored: str, *, may_link: bool) -> None:
        def write(draft: Path) -> None:
            if not (may_link and try_link(self._store.path(stored), draft)):
                shutil.copyfile(self._store.path(stored), draft)

        self._place(name, write)

    def _place(self, name: str, write: Callable[[Path], object]) -> None:
        try:
            write(self._draft)
            self._draft.replace(self._folder / name)
        finally:
            # Remove the draft even after a rename, which does nothing if both names link to the same file.
            self._draft.unlink(missing_ok=True)


def write_archive(store: Store, run: StoredRun, output: IO[bytes], warn: Callable[[str], None]) -> None:
    """Stream the result files as a tar archive."""
    with ExitStack() as stack:
        files: dict[str, IO[bytes]] = {}
        # All are opened first, because a running aggregator may prune them while they are being sent.
        for name in run.record.result_files:
            artefact = run.record.source_of(name)
            if artefact and artefact.text is not None:
                files[name] = io.BytesIO(artefact.text.encode())
            elif artefact:
                path = stack.enter_context(store.local(artefact.file))
                files[name] = stack.enter_context(path.open("rb"))
        # Write the history to a file first, because a tar archive needs each file's size before its content.
        files[HISTORY] = stack.enter_context(tempfile.TemporaryFile())
        _write_lines(run.history.lines(warn), files[HISTORY])
        files[SPEC] = io.BytesIO(_spec_bytes(store, run.record))
        archive = stack.enter_context(tarfile.open(fileobj=output, mode="w|"))
        for name, file in files.items():
            member = tarfile.TarInfo(name)
            member.size = file.seek(0, os.SEEK_END)
            file.seek(0)
            archive.addfile(member, file)


def _write_lines(lines: Iterable[HistoryLine], file: IO[bytes]) -> int:
    return sum(file.write(f"{line.to_json()}\n".encode()) for line in lines)


def _spec_bytes(store: Store, record: CommitRecord) -> bytes:
    return json.dumps(stored_setup(store, record).spec, indent=1).encode() + b"\n"
