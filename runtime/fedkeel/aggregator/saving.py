"""Saves the run: it commits what the workflow asks for, and keeps the result files up to date.

The methods block, and the worker calls them one at a time. Others only call `task_statistics` and
`newest_commit`.
"""

import logging
import time
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedkeel.aggregator.downloads import Download
from fedkeel.aggregator.models import Models
from fedkeel.aggregator.server_state import SERVER_STATE
from fedkeel.protocol.references import Reference
from fedkeel.rounds.artefacts import ModelOfRound, Tree
from fedkeel.rounds.workflow import Commit
from fedkeel.spec.schema import FederationSpec
from fedkeel.storage.artefacts import NewModel, Storable, read_artefact
from fedkeel.storage.commits import CommitLog, Head
from fedkeel.storage.folder import Folder
from fedkeel.storage.history import DAMAGE
from fedkeel.storage.records import CommitRecord, StorageError
from fedkeel.storage.restoring import StoredRun
from fedkeel.storage.results import ResultFolder
from fedkeel.storage.state_files import reopen_state
from fedkeel.storage.store import Store
from fedkeel.tensors.layout import Layout, Section
from fedkeel.tensors.stored import StoredTensor
from fedkeel.tensors.trees import in_memory
from fedkeel.workflows.jobs import MODEL, TASK_STATISTICS

log = logging.getLogger(__name__)


class Saver:
    """Writes the aggregator's models and state to the commit log, and reads them back.

    `export` is the folder of the result files.
    """

    def __init__(self, spec: FederationSpec, store: Store, export: Path | None, models: Models) -> None:
        self._spec = spec
        self._log = CommitLog(store)
        self._export = export
        self._models = models
        self._results: ResultFolder | None = None
        self._stored_commit: Commit | None = None
        """The commit that was stored last. A repeated call of `commit` does not store it again."""
        self.trees: dict[str, Mapping[str, Any]] = {}
        """The workflow's Tree artefacts in the last commit."""

    def load(self) -> StoredRun | None:
        """Go on from the newest whole commit."""
        run = self._log.open()
        if run:
            artefacts = run.record.artefacts
            trees = {name: run.contents[name] for name in run.contents if artefacts[name].kind == "tree"}
            server_state = trees.pop(SERVER_STATE, {})
            self.trees = {name: in_memory(tree) for name, tree in trees.items()}
            if run.layout:
                self._models.restore(artefacts[MODEL].round, run.contents[MODEL], server_state)
        if self._export and isinstance(self._log.store, Folder):
            self._results = ResultFolder(self._log.store, self._export, run.history if run else None)
        return run

    def commit(self, commit: Commit) -> CommitRecord:
        """Store the commit, and then export it. After an OSError the call may be repeated."""
        record = self._log.head
        if record is None or commit is not self._stored_commit:
            record = self._log.append(
                commit, self._contents(commit), self._spec, self._model_layout(), time.time()
            )
            self._stored_commit = commit
            kept = {name: tree for name, tree in self.trees.items() if name in record.lasting}
            new_trees = {name: new.value for name, new in commit.artefacts.items() if isinstance(new, Tree)}
            self.trees = kept | new_trees
            self._read_slots_from_store(record)
        self.export()
        return record

    def download(self) -> Download | None:
        """Encode what the last commit offers to the sites."""
        record = self._log.head
        if record is None or record.download is None:
            return None
        artefact = record.artefacts[record.download]
        if artefact.kind == "model":
            return self._models.publish(Reference(artefact.round, artefact.crc32))
        return Download.of_question(self.trees[record.download], artefact.round)

    def task_statistics(self) -> str:
        """Return the JSON that tasks get as `task.statistics`. It is empty until that has been committed."""
        text: str = self.trees.get(TASK_STATISTICS, {}).get("json", "")
        return text

    def newest_commit(self) -> Head | None:
        return self._log.newest()

    def export(self) -> None:
        """Bring the result files up to the newest commit."""
        # Write nothing if another aggregator has committed, because its result files are newer than ours.
        if self._results and not self._log.is_superseded():
            self._results.update(self._log.head)

    def open_model(self, round: int) -> dict[str, StoredTensor]:
        """Open an earlier model that the last commit holds."""
        if self._log.head is None:
            raise RuntimeError("nothing has been committed")
        try:
            model: dict[str, StoredTensor] = read_artefact(
                self._log.store, self._log.head.models()[round], self._model_layout()
            )
        except DAMAGE as error:
            raise StorageError(f"the model of round {round} is damaged ({error})") from None
        return model

    def prune(self) -> None:
        self._log.prune(with_seals=self._spec.secure_aggregation is not None)

    def close(self) -> None:
        try:
            if self._results and not self._log.is_superseded():
                self._results.detach()
        except OSError as error:
            log.warning("The result files are still links into the store, so copy before editing: %s", error)

    def _read_slots_from_store(self, record: CommitRecord) -> None:
        """Read the optimizer's slots from their committed file from now on, which frees their scratch file.

        They are often several times as large as the model, and the next round writes as many again.
        """
        state = self._models.state
        store = self._log.store
        if state.has_slots_in_files and isinstance(store, Folder):
            # If another aggregator has deleted the file already, the slots can stay where they are.
            with suppress(FileNotFoundError):
                tree = reopen_state(store.path(record.artefacts[SERVER_STATE].file))
                self._models.state = state.with_slots_of(tree)

    def _contents(self, commit: Commit) -> dict[str, Storable]:
        """Work out what has to be written. A model, and the server's state with it, is written only once."""
        head = self._log.head
        stored_models = head.models() if head else {}
        contents: dict[str, Storable] = {}
        for name, content in commit.artefacts.items():
            if not isinstance(content, ModelOfRound):
                contents[name] = content
            elif content.round in stored_models:
                contents[name] = stored_models[content.round]
            else:
                contents |= self._new_model(name, content.round)
        if head and SERVER_STATE in head.artefacts and contents.get(MODEL) == head.artefacts[MODEL]:
            contents[SERVER_STATE] = head.artefacts[SERVER_STATE]
        return contents

    def _new_model(self, name: str, round: int) -> dict[str, Storable]:
        if round != self._models.round:
            raise RuntimeError(f"the {name} is that of round {round}, which the last commit does not hold")
        bundle = self._models.newest
        contents: dict[str, Storable] = {
            name: NewModel(bundle.layout.sections[Section.MODEL], bundle.section(Section.MODEL))
        }
        if state := self._models.state.as_tree(bundle.section(Section.OPTIMIZER)):
            contents[SERVER_STATE] = Tree(state)
        return contents

    def _model_layout(self) -> Layout | None:
        layout = self._models.layout
        return layout.sections[Section.MODEL] if layout else None
