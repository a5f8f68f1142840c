"""The files that users take away. They are derived from the commits, never read back."""

import io
import json
import os
import shutil
import tarfile
from collections.abc import Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

from fedkeel.status.history import HistoryLine
from fedkeel.storage.commits import StoredRun
from fedkeel.storage.folder import Folder, try_link
from fedkeel.storage.records import CommitRecord, Setup, unseal
from fedkeel.storage.store import Store

LAST = "last.safetensors"
BEST = "best.safetensors"
HISTORY = "history.jsonl"
CROSS_SITE = "cross-site.json"
SPEC = "run-spec.json"
FAILURE = "run-failure.txt"
RESULT_FILES = (LAST, BEST, HISTORY, CROSS_SITE, SPEC, FAILURE)
STORE = "store"
"""The folder beside them that holds a local run's commits."""


def note_failure(folder: Path, message: str | None) -> None:
    """No commit records a failure, so whoever follows the run does. None says that it has not failed."""
    if message is None:
        (folder / FAILURE).unlink(missing_ok=True)
    else:
        (folder / FAILURE).write_text(f"{message}\n", "utf-8", errors="replace")


def _spec(store: Store, record: CommitRecord) -> dict[str, Any]:
    return Setup.model_validate(unseal(store.read(record.setup))).spec


def _json_bytes(value: object) -> bytes:
    return json.dumps(value, indent=1).encode() + b"\n"


def _model_names(record: CommitRecord) -> dict[str, str]:
    """While no model has a score, the last one stands in for the best."""
    return {LAST: record.model.name, BEST: (record.best_model or record.model).name}


def _history_bytes(lines: Iterable[HistoryLine]) -> bytes:
    return "".join(line.to_json() + "\n" for line in lines).encode()


def _matrix_bytes(record: CommitRecord) -> bytes | None:
    matrix = record.progress.cross_site and json.loads(record.progress.to_json())["crossSite"]
    return _json_bytes(matrix) if matrix else None


class ResultFolder:
    """Keeps the files current during a run, as hard links, which cost nothing per round."""

    def __init__(self, store: Folder, folder: Path, run: StoredRun | None) -> None:
        self._store = store
        self._folder = folder
        self._draft = folder / ".result.draft"
        self._sources: dict[str, Path] = {}
        self._unwritten = list(run.history) if run else []
        self._newest_line = self._unwritten[-1].round if self._unwritten else -1
        self._history_bytes: int | None = None
        self._setup = ""

    def update(self, record: CommitRecord | None) -> None:
        """After an OSError the call may be repeated."""
        if self._history_bytes is None:
            self._folder.mkdir(parents=True, exist_ok=True)
            self._draft.unlink(missing_ok=True)
        if record:
            self._place_models(record)
            if record.setup != self._setup:
                self._write(SPEC, _json_bytes(_spec(self._store, record)))
                self._setup = record.setup
            if (line := record.progress.last_scored) and line.round > self._newest_line:
                self._unwritten.append(line)
                self._newest_line = line.round
        content = _history_bytes(self._unwritten)
        if self._history_bytes is None:
            self._write(HISTORY, content)
        elif content:
            with (self._folder / HISTORY).open("ab") as file:
                # A full disk may have left part of a line.
                if file.tell() > self._history_bytes:
                    file.truncate(self._history_bytes)
                file.write(content)
        self._history_bytes, self._unwritten = (self._history_bytes or 0) + len(content), []

    def detach(self) -> None:
        """Turn the links into copies, so that overwriting a result cannot harm the store."""
        for name, source in self._sources.items():
            self._place(name, source, link=False)

    def _place_models(self, record: CommitRecord) -> None:
        for name, stored in _model_names(record).items():
            if self._sources.get(name) != (source := self._store.path(stored)):
                self._place(name, source, link=True)
                self._sources[name] = source
        if matrix := _matrix_bytes(record):
            self._write(CROSS_SITE, matrix)
        else:
            (self._folder / CROSS_SITE).unlink(missing_ok=True)

    def _write(self, name: str, content: bytes) -> None:
        try:
            self._draft.write_bytes(content)
            self._draft.replace(self._folder / name)
        finally:
            self._draft.unlink(missing_ok=True)

    def _place(self, name: str, source: Path, *, link: bool) -> None:
        try:
            if not (link and try_link(source, self._draft)):
                shutil.copyfile(source, self._draft)
            self._draft.replace(self._folder / name)
        finally:
            # Renaming onto another link to the same file leaves the draft in place.
            self._draft.unlink(missing_ok=True)


def write_archive(store: Store, run: StoredRun, output: BinaryIO) -> None:
    """Stream the files as a tar archive."""
    with ExitStack() as stack:
        # Open both first: a running aggregator may prune them while they are being sent.
        files: dict[str, BinaryIO] = {
            name: stack.enter_context(stack.enter_context(store.local(stored)).open("rb"))
            for name, stored in _model_names(run.record).items()
        }
        files[HISTORY] = io.BytesIO(_history_bytes(run.history))
        files[SPEC] = io.BytesIO(_json_bytes(_spec(store, run.record)))
        if matrix := _matrix_bytes(run.record):
            files[CROSS_SITE] = io.BytesIO(matrix)
        archive = stack.enter_context(tarfile.open(fileobj=output, mode="w|"))
        for name, file in files.items():
            member = tarfile.TarInfo(name)
            member.size = file.seek(0, os.SEEK_END)
            file.seek(0)
            archive.addfile(member, file)
