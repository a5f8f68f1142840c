"""The log of commits.

Data goes under unique names; then a numbered record that points to it is created only if absent.
That one step is the commit, and it also decides between two aggregators. Records are never
deleted: together they are the history, and a number that stays taken cannot be won by a stale writer.
"""

import hashlib
import logging
import re
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any

from pydantic import ValidationError

from fedkeel.privacy.accountant import with_rounds
from fedkeel.rounds.progress import Progress
from fedkeel.spec.schema import FederationSpec
from fedkeel.status.history import HistoryLine
from fedkeel.storage.folder import DRAFT, is_disk_full
from fedkeel.storage.records import CommitRecord, ModelFile, Setup, StorageError, model_crc32, seal, unseal
from fedkeel.storage.state_files import read_state, write_state
from fedkeel.storage.store import Store
from fedkeel.storage.tensor_files import read_tensors, write_tensors
from fedkeel.tensors.dtypes import Array, Model
from fedkeel.tensors.layout import Layout

log = logging.getLogger(__name__)

_RECORD = re.compile(r"commits/(\d+)\.json")
_MODEL = re.compile(r"models/(\d+)-.*")
_READS_AT_ONCE = 32
_WORTH_A_THREAD_BYTES = 2**22
_DAMAGE = (ValueError, FileNotFoundError)


class Superseded(Exception):
    """Another aggregator has committed to this store."""


@dataclass(frozen=True)
class StoredRun:
    record: CommitRecord
    spec: FederationSpec
    layout: Layout
    model: Model
    state: dict[str, Any]
    history: list[HistoryLine]
    warnings: list[str]


class CommitLog:
    def __init__(self, folder: Store) -> None:
        self.folder = folder
        self._next_number = 0
        self._head: CommitRecord | None = None
        self._fallback: CommitRecord | None = None
        self._setup_name: str | None = None
        self._is_swept = False

    def open(self) -> StoredRun | None:
        """Load the newest whole commit, or None if the store is new. It writes nothing."""
        names = {
            int(found[1]): found[0] for found in map(_RECORD.fullmatch, self.folder.names("commits")) if found
        }
        if not names:
            return None
        self.folder.settle("commits")
        self._next_number = max(names) + 1
        records: dict[int, CommitRecord] = {}
        damage: dict[int, str] = {}
        for number, content in self._fetch(names):
            try:
                records[number] = CommitRecord.model_validate(self._read(names[number], content.result()))
            except _DAMAGE as error:
                damage[number] = f"{names[number]} is damaged ({error})"
        for number in sorted(records, reverse=True):
            try:
                # Two commits of one round share its model. An unreadable one counts as a round of its own.
                later = {records[n].model.name if n in records else str(n) for n in damage if n > number}
                forgotten = len(later - {records[number].model.name})
                return self._restore(
                    [r for n, r in records.items() if n <= number], number, damage, forgotten
                )
            except _DAMAGE as error:
                damage[number] = f"the data of {names[number]} is damaged ({error})"
        raise StorageError(
            f"{self.folder.root} holds no whole commit: {damage[max(damage)]}; "
            "restore it from a backup, or start again in an empty place"
        )

    def append(
        self,
        progress: Progress,
        spec: FederationSpec,
        layout: Layout,
        model: Mapping[str, Array],
        now: float,
        state: Mapping[str, Any] | None = None,
    ) -> CommitRecord:
        """After an OSError nothing is committed, and the call may be repeated."""
        head, stem = self._head, f"models/{self._next_number:08d}-{uuid.uuid4().hex[:12]}"
        is_new_model = head is None or head.model.round != progress.round
        try:
            if head and not is_new_model:
                file, state_name = head.model, head.state
            else:
                file = self._write_model(f"{stem}.safetensors", progress.round, layout, model)
                state_name = self._write_state(f"{stem}.state.safetensors", state)
            known = (head.models() if head else {}) | {file.round: file}
            record = CommitRecord(
                time=now,
                setup=self._write_setup(spec, layout),
                model=file,
                best_model=progress.best and known[progress.best.round],
                held_model=progress.held and known[progress.held.round],
                state=state_name,
                progress=progress,
            )
            self.folder.create(self._next_record(), seal(record))
        except OSError as error:
            # A rival that has won also prunes our drafts, so losing may show as any error.
            if self.is_superseded():
                raise Superseded(f"another aggregator has committed to {self.folder.root}") from None
            if is_disk_full(error):
                # What a crash left under this number could keep the disk full for good. If it is a live
                # rival's instead, that one's commit reads as damaged, and the one before is still there.
                self._prune(self._next_number + 1)
            raise
        self._next_number += 1
        self._head, self._fallback = record, head if is_new_model else self._fallback
        return record

    def prune(self) -> None:
        """Call after each commit. It is apart, because the next round need not wait for it."""
        # The commit stands, and the next one prunes what this leaves.
        try:
            self._prune(self._next_number)
        except (OSError, StorageError) as error:
            log.warning("Earlier models stay in the store for now: %s", error)

    def is_superseded(self) -> bool:
        return self.folder.exists(self._next_record())

    def read_best_model(self, round: int, layout: Layout) -> Model:
        if not (self._head and (file := self._head.models().get(round))):
            raise RuntimeError(f"the newest commit does not keep model {round}")
        try:
            return self._read_model(file, layout)
        except _DAMAGE as error:
            raise StorageError(f"the best model is damaged ({error})") from None

    def _fetch(self, names: Mapping[int, str]) -> Iterator[tuple[int, Future[bytes]]]:
        """Several at a time, because an object store takes tens of milliseconds for each."""
        numbers = sorted(names)
        with ThreadPoolExecutor(_READS_AT_ONCE) as pool:
            for start in range(0, len(numbers), _READS_AT_ONCE):
                batch = numbers[start : start + _READS_AT_ONCE]
                yield from [(number, pool.submit(self.folder.read, names[number])) for number in batch]

    def _next_record(self) -> str:
        return f"commits/{self._next_number:08d}.json"

    def _read(self, name: str, content: bytes = b"") -> object:
        content = content or self.folder.read(name)
        try:
            return unseal(content)
        except StorageError as error:
            raise StorageError(f"{self.folder.root}/{name}: {error}") from None

    def _restore(
        self, records: list[CommitRecord], number: int, damage: dict[int, str], forgotten: int
    ) -> StoredRun:
        """`forgotten` is how many rounds the later commits may have made known."""
        head = records[-1]
        setup = Setup.model_validate(self._read(head.setup))
        try:
            spec = FederationSpec.model_validate(setup.spec)
        except ValidationError:
            # Its checksum held, so this is not damage, and falling back would discard work.
            raise StorageError(
                f"{self.folder.root} was made with settings unknown here; use a newer fedkeel"
            ) from None
        layout = Layout.from_rows(setup.tensors)
        model = self._read_model(head.model, layout)
        state = {}
        if head.state:
            with self.folder.local(head.state) as path:
                state = read_state(path)
        # Where a round was redone after damage, the later line replaces the earlier.
        lines = {
            line.round: line
            for r in records
            for line in (r.progress.previous, r.progress.last_scored)
            if line
        }
        count = head.progress.round + head.progress.scored
        warnings = [
            f"{damage[n]}; fell back to round {head.progress.round}" for n in sorted(damage) if n > number
        ]
        if lost := [n for n in range(count) if n not in lines]:
            warnings.append(f"damaged or missing commits have cost the history of {len(lost)} rounds")
        try:
            if head.best_model and head.best_model != head.model:
                self._read_model(head.best_model, layout)
        except _DAMAGE as error:
            warnings.append(f"the best model is damaged ({error}); it is chosen again from here on")
            head = head.model_copy(
                update={"best_model": None, "progress": head.progress.model_copy(update={"best": None})}
            )
        try:
            if head.held_model:
                self._read_model(head.held_model, layout)
        except _DAMAGE as error:
            warnings.append(f"a model that might have become the best is damaged ({error})")
            head = head.model_copy(
                update={"held_model": None, "progress": head.progress.model_copy(update={"held": None})}
            )
        if spec.privacy and forgotten:
            # The rounds that are done again have been made known already, at a rate that is lost with them.
            spent = with_rounds(head.progress.privacy_spent or (), 1.0, forgotten)
            head = head.model_copy(
                update={"progress": head.progress.model_copy(update={"privacy_spent": spent})}
            )
        self._head = head
        self._fallback = next((r for r in reversed(records) if r.model.round < head.model.round), None)
        history = [lines[n] for n in range(count) if n in lines]
        return StoredRun(head, spec, layout, model, state, history, warnings)

    def _read_model(self, file: ModelFile, layout: Layout) -> Model:
        with self.folder.local(file.name) as path:
            tensors, _ = read_tensors(path)
        layout.require_same(Layout.of(tensors))
        if model_crc32(layout, tensors) != file.crc32:
            raise ValueError(f"the checksum of {file.name} does not match")
        return {info.name: tensors[info.name] for info in layout}

    def _write_model(self, name: str, round: int, layout: Layout, model: Mapping[str, Array]) -> ModelFile:
        checksum: Callable[[], int] = partial(model_crc32, layout, model)
        with ThreadPoolExecutor(1) as helper:
            if layout.nbytes > _WORTH_A_THREAD_BYTES:
                checksum = helper.submit(checksum).result
            self.folder.put(name, lambda path: write_tensors(path, model, ("round", str(round))))
            return ModelFile(name=name, round=round, crc32=checksum())

    def _write_state(self, name: str, state: Mapping[str, Any] | None) -> str | None:
        if not state:
            return None
        self.folder.put(name, lambda path: write_state(path, state))
        return name

    def _write_setup(self, spec: FederationSpec, layout: Layout) -> str:
        if self._setup_name is None:
            # Pod templates do not shape the result, and may hold secrets in plain environment values.
            private = {"pod_template"}
            stored = spec.for_storing().model_dump(
                mode="json",
                by_alias=True,
                exclude_defaults=True,
                exclude={"learner": private, "aggregator": private, "collaborators": {"__all__": private}},
            )
            content = seal(Setup(spec=stored, tensors=layout.rows()))
            name = f"setups/{hashlib.sha256(content).hexdigest()[:24]}.json"
            self.folder.put(name, lambda path: path.write_bytes(content))
            self._setup_name = name
        return self._setup_name

    def _prune(self, below: int) -> None:
        """Keep the models of this commit and of the round before. A later number belongs to a rival."""
        needed = {name for record in (self._head, self._fallback) if record for name in record.file_names()}
        for found in map(_MODEL.fullmatch, self.folder.names("models")):
            if found and int(found[1]) < below and found[0] not in needed:
                self.folder.delete(found[0])
        # Only a crash leaves these, and listing the records takes longer with every round.
        if not self._is_swept:
            self._is_swept = True
            for name in self.folder.names("commits"):
                if name.endswith(DRAFT) and name < self._next_record():
                    self.folder.delete(name)
