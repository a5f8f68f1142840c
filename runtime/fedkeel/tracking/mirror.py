"""Brings a run in MLflow up to date with a store.

Nothing is queued, and nothing is written to the store. What there is to send is read from the commits, and
what has been sent is noted in tags of the MLflow run. So an update may be cut off at any point and be made
again, by this process or by a later one.
"""

import hashlib
import os
import tempfile
import time
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from fedkeel.rounds.endings import Ending
from fedkeel.status.history import Best
from fedkeel.status.result_files import HISTORY
from fedkeel.storage.commits import Head
from fedkeel.storage.folder import PIECE_BYTES
from fedkeel.storage.history import DatedLine, History, readable_records
from fedkeel.storage.records import Artefact, StorageError
from fedkeel.storage.restoring import stored_setup
from fedkeel.storage.store import Store
from fedkeel.tracking import entries
from fedkeel.tracking.client import Client
from fedkeel.tracking.run import MAX_METRICS, MlflowRun

_ROUND = "fedkeel.round"
"""This tag has the last round whose metrics are all there."""
_CHANGED = "fedkeel.changed."
_FILE = "fedkeel.file."
"""The tags with this prefix say which version of each file is there."""


@dataclass(frozen=True)
class Snapshot:
    """How a run stands."""

    head: Head
    best: Best | None
    ending: Ending | None


class Mirror:
    """Copies one store's run to one experiment."""

    def __init__(self, client: Client, experiment: str, name: str, store: Store, scratch: Path) -> None:
        self.client = client
        self._experiment = experiment
        self._name = name
        self._store = store
        self._scratch = scratch
        self._run: MlflowRun | None = None
        self._setup = ""
        """The setup whose settings the MLflow run has."""
        self._first_commit = 0
        """The MLflow run has the lines of all commits before this one."""

    def update(self, snapshot: Snapshot) -> None:
        """Send what MLflow lacks. This blocks. It raises Trouble, or the errors of the store."""
        run = self._open(snapshot.head)
        if not snapshot.ending and run.status != "RUNNING":
            run.set_status("RUNNING")
            run.set_tags({"fedkeel.message": ""})
        self._send_settings(run, snapshot.head)
        self._send_rounds(run, snapshot.head)
        if best := snapshot.best:
            run.set_tags({f"fedkeel.best.{name}": entries.tag_value(str(value)) for name, value in best})
        if snapshot.ending:
            # The status goes first, so that it is right even on a server that takes no files.
            self._send_ending(run, snapshot.ending, snapshot.head)
            self._send_files(run, snapshot.head)

    def _open(self, head: Head) -> MlflowRun:
        """Ask the server what it has. It may have been replaced, or the run deleted, since the last time."""
        first = next(readable_records(self._store, range(head.count)), None)
        if first is None:
            raise StorageError(f"{self._store.root} has no commit that can be read")
        _, record = first
        # The first commit tells a run from every other. The place tells it from a copy of its folder.
        identity = hashlib.sha256(os.fsencode(f"{record.time!r} {record.setup} {self._place}")).hexdigest()
        start_ms = entries.milliseconds(record.time)
        run = MlflowRun.open(self.client, self._experiment, identity[:32], self._name, start_ms)
        before = self._run
        if not before or run.id != before.id or _last_round(run) < _last_round(before):
            self._setup = ""
            self._first_commit = 0
        self._run = run
        return run

    @cached_property
    def _place(self) -> str:
        root = self._store.root
        return str(root.resolve() if isinstance(root, Path) else root)

    def _send_settings(self, run: MlflowRun, head: Head) -> None:
        if head.record.setup == self._setup:
            return
        settings = entries.parameters_of(stored_setup(self._store, head.record).spec)
        run.add_parameters(settings)
        changes = {}
        for key, first_value in run.parameters.items():
            value = settings.get(key, "")
            if value != first_value or _CHANGED + key in run.tags:
                changes[_CHANGED + key] = value
        run.set_tags(changes)
        self._setup = head.record.setup

    def _send_rounds(self, run: MlflowRun, head: Head) -> None:
        history = History(self._store, range(self._first_commit, head.count), head.record)
        batch: list[dict[str, Any]] = []
        last: DatedLine | None = None
        """The last line whose metrics have all been sent, or are in the batch."""

        def send_batch() -> None:
            run.add_metrics(batch, {_ROUND: str(last.line.round)} if last else {})
            batch.clear()
            if last:
                self._first_commit = last.commit

        for dated in history.dated_lines():
            if dated.line.round <= _last_round(run):
                self._first_commit = dated.commit
                continue
            metrics = list(entries.metrics_of(dated))
            # A round is split between requests only if it is too large for one.
            if batch and len(batch) + len(metrics) > MAX_METRICS:
                send_batch()
            for metric in metrics:
                if len(batch) == MAX_METRICS:
                    send_batch()
                batch.append(metric)
            last = dated
        if batch:
            send_batch()

    def _send_ending(self, run: MlflowRun, ending: Ending, head: Head) -> None:
        run.set_tags({"fedkeel.message": entries.tag_value(ending.message)})
        if ending.succeeded:
            run.set_status("FINISHED", end_time=entries.milliseconds(head.record.time))
        else:
            run.set_status("FAILED", end_time=entries.milliseconds(time.time()))

    def _send_files(self, run: MlflowRun, head: Head) -> None:
        # In name order, the best model comes first.
        for name in sorted(head.record.result_files):
            if artefact := head.record.source_of(name):
                self._send_artefact(run, name, artefact)
        version = f"commit {head.count - 1}"
        if run.tags.get(_FILE + HISTORY) == version:
            return
        # The history goes to a file first, because an upload starts with its size.
        with tempfile.TemporaryFile(dir=self._scratch) as file:
            for line in History(self._store, range(head.count), head.record).lines():
                file.write(f"{line.to_json()}\n".encode())
            size = file.tell()
            file.seek(0)
            self.client.upload(run.artifact_uri, HISTORY, size, iter(lambda: file.read(PIECE_BYTES), b""))
        run.set_tags({_FILE + HISTORY: version})

    def _send_artefact(self, run: MlflowRun, name: str, artefact: Artefact) -> None:
        version = hashlib.sha256(artefact.to_json().encode()).hexdigest()[:16]
        if run.tags.get(_FILE + name) == version:
            return
        self.client.upload(run.artifact_uri, name, *self._content_of(artefact))
        run.set_tags({_FILE + name: version})

    def _content_of(self, artefact: Artefact) -> tuple[int, Iterator[bytes]]:
        if artefact.text is None:
            return self._store.stream(artefact.file)
        content = artefact.text.encode()
        return len(content), iter([content])


def _last_round(run: MlflowRun) -> int:
    text = run.tags.get(_ROUND, "")
    return int(text) if text.isdecimal() else -1
