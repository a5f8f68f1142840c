"""The log of commits.

Data goes under unique names; then a numbered record that points to it is created only if absent.
That one step is the commit, and it also decides between two aggregators. Records are never
deleted: together they are the history, and a number that stays taken cannot be won by a stale writer.
"""

import hashlib
import logging
import re
import uuid
from collections.abc import Mapping
from dataclasses import dataclass

from fedkeel.rounds.workflow import Commit
from fedkeel.spec.schema import FederationSpec
from fedkeel.storage.artefacts import Storable, write_artefact
from fedkeel.storage.folder import DRAFT, is_disk_full
from fedkeel.storage.history import record_name, record_numbers
from fedkeel.storage.records import CommitRecord, Setup, StorageError, seal
from fedkeel.storage.restoring import StoredRun, restore
from fedkeel.storage.seals import prune_seals
from fedkeel.storage.store import Store
from fedkeel.tensors.layout import Layout

log = logging.getLogger(__name__)

_DATA_FILE = re.compile(r"models/(\d+)-.*")


class Superseded(Exception):
    """Another aggregator has committed to this store."""


@dataclass(frozen=True)
class Head:
    """The newest commit of a run, and how many commits the store has."""

    record: CommitRecord
    count: int


class CommitLog:
    """Adds commits to a store, and deletes the files that the run can no longer need."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.head: CommitRecord | None = None
        self._round_before: CommitRecord | None = None
        self._next_number = 0
        self._setup_name: str | None = None
        self._has_removed_drafts = False

    def open(self) -> StoredRun | None:
        """Load the newest whole commit, or return None if the store is new. It writes nothing."""
        numbers = record_numbers(self.store)
        if not numbers:
            return None
        self.store.sync_folder("commits")
        self._next_number = numbers[-1] + 1
        run = restore(self.store, numbers)
        self.head = run.record
        self._round_before = run.round_before
        return run

    def append(
        self,
        commit: Commit,
        contents: Mapping[str, Storable],
        spec: FederationSpec,
        layout: Layout | None,
        now: float,
    ) -> CommitRecord:
        """Store a commit, with `contents` as its artefacts. `layout` is that of the run's models.

        After an OSError nothing is committed, and the call may be repeated.
        """
        head = self.head
        round = commit.progress.round
        stem = f"models/{self._next_number:08d}-{uuid.uuid4().hex[:12]}"
        kept = head.lasting_artefacts() if head else {}
        result_files = head.lasting_result_files() if head else {}
        result_files |= {name: list(sources) for name, sources in commit.result_files.items()}
        try:
            artefacts = kept | {
                name: write_artefact(self.store, stem, name, round, new) for name, new in contents.items()
            }
            record = CommitRecord(
                time=now,
                setup=self._write_setup(spec, layout),
                artefacts=artefacts,
                optional=sorted(commit.optional),
                lasting=sorted({*kept, *commit.lasting}),
                download=commit.download,
                result_files=result_files,
                abandoned=head.abandoned if head else [],
                progress=commit.progress,
            )
            self.store.create(record_name(self._next_number), seal(record))
        except OSError as error:
            # Check for another aggregator after any error. One that has committed first also deletes our
            # drafts, so losing to it does not always raise FileExistsError.
            if self.is_superseded():
                raise Superseded(f"another aggregator has committed to {self.store.root}") from None
            if is_disk_full(error):
                # Delete the files under this commit's number too, because those of a crash could keep the
                # disk full for good. If they belong to a running aggregator, its commit reads as damaged, and
                # the commit before it remains.
                self._prune(below=self._next_number + 1)
            raise
        self._next_number += 1
        self.head = record
        if head and head.progress.round != round:
            self._round_before = head
        return record

    def prune(self, *, with_seals: bool = False) -> None:
        """Delete the files that the run no longer needs. Call this after each commit.

        It is not part of `append`, because the next round need not wait for it.
        """
        try:
            self._prune(below=self._next_number)
            if with_seals and self.head:
                prune_seals(self.store, self.head.progress.round)
        except (OSError, StorageError) as error:
            # The commit stands, and the next call deletes what this one leaves.
            log.warning("Earlier models stay in the store for now: %s", error)

    def newest(self) -> Head | None:
        """Return the newest commit. Another thread may call this, and may then count one commit more."""
        record = self.head
        return Head(record, self._next_number) if record else None

    def is_superseded(self) -> bool:
        return self.store.exists(record_name(self._next_number))

    def _write_setup(self, spec: FederationSpec, layout: Layout | None) -> str:
        if self._setup_name is None:
            # Pod templates do not shape the result, and may hold secrets in plain environment values.
            private = {"pod_template"}
            stored = spec.for_storing().model_dump(
                mode="json",
                by_alias=True,
                exclude_defaults=True,
                exclude={"learner": private, "aggregator": private, "collaborators": {"__all__": private}},
            )
            content = seal(Setup(spec=stored, tensors=layout.rows() if layout else []))
            name = f"setups/{hashlib.sha256(content).hexdigest()[:24]}.json"
            self.store.put(name, lambda path: path.write_bytes(content))
            self._setup_name = name
        return self._setup_name

    def _prune(self, below: int) -> None:
        """Delete the data files that neither the newest commit nor the round before it needs.

        Files with a commit number from `below` on are kept, because another aggregator may be writing them.
        """
        needed = {
            name for record in (self.head, self._round_before) if record for name in record.file_names()
        }
        for name in self.store.names("models"):
            found = _DATA_FILE.fullmatch(name)
            if found and int(found[1]) < below and name not in needed:
                self.store.delete(name)
        if not self._has_removed_drafts:
            self._has_removed_drafts = True
            self._remove_draft_records()

    def _remove_draft_records(self) -> None:
        """Delete the drafts of commit records.

        Only a crash leaves such drafts, and listing the records takes longer each round, so this runs once.
        """
        next_record = record_name(self._next_number)
        drafts = [name for name in self.store.scan("commits") if name.endswith(DRAFT) and name < next_record]
        for name in sorted(drafts):
            self.store.delete(name)
