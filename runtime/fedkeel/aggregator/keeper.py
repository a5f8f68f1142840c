"""Carries out the round machine's effects on tensors and storage.

The methods block, and are called from one worker thread. Only `is_sound` may be called from another.
"""

import logging
import threading
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

from fedkeel.aggregation.round import Round
from fedkeel.aggregation.server import ServerStep, Unusable
from fedkeel.aggregator.downloads import Deltas, Download, narrow_to_codec
from fedkeel.codec.tensor_codec import TensorCodec
from fedkeel.rounds.progress import Progress
from fedkeel.spec.schema import FederationSpec
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.status.history import GLOBAL_BEST, GLOBAL_LAST
from fedkeel.storage.commits import CommitLog, StoredRun
from fedkeel.storage.folder import Folder
from fedkeel.storage.records import CommitRecord, content_id, model_crc32
from fedkeel.storage.results import ResultFolder
from fedkeel.storage.sources import fitted, read_model
from fedkeel.storage.store import open_store
from fedkeel.tensors.db import TensorDB
from fedkeel.tensors.dtypes import Array, Model, is_sound
from fedkeel.tensors.key import model_key, trained_key
from fedkeel.tensors.layout import Layout, is_optimizer_state
from fedkeel.tensors.stored import StoredTensor

log = logging.getLogger(__name__)

_RESIDUALS = "download"
_SITE_OPTIMIZER = "sites"
"""Stored apart from the model, so that a result file holds only what the learner can load."""


class ModelKeeper:
    def __init__(
        self, spec: FederationSpec, store: Path | str, scratch: Path, export: Path | None, code: Path | None
    ) -> None:
        self._spec = spec
        self._log = CommitLog(open_store(store, scratch))
        self._export = export
        self._results: ResultFolder | None = None
        self._record: CommitRecord | None = None
        self._scratch = scratch
        self._code = code
        self._state: dict[str, Any] = {}
        self._offered: Model | None = None
        self._round = 0
        self._served_id = ""
        self._deltas: Deltas | None = None
        self.stopping = threading.Event()
        self.db = TensorDB()
        self.upload_codec = TensorCodec(spec.compression.upload)
        self.layout: Layout | None = None

    @cached_property
    def _server_step(self) -> ServerStep:
        return ServerStep(self._spec.aggregation, self.db, self._code)

    def prepare(self) -> None:
        """Raise RuleFailed now, rather than after a round, if a custom rule cannot be imported."""
        _ = self._server_step

    def load(self) -> StoredRun | None:
        run = self._log.open()
        if run:
            self._state = dict(run.state)
            slots = self._state.pop(_SITE_OPTIMIZER, {})
            layout = Layout([*run.layout, *(Layout.of(slots, slots) if slots else ())])
            self._install(layout, run.record.progress.round, run.model | slots)
            self._record = run.record
        if self._export and isinstance(self._log.folder, Folder):
            self._results = ResultFolder(self._log.folder, self._export, run)
        return run

    def export(self) -> None:
        """Bring the result files up to the newest commit."""
        # The result files of a rival that has won are newer than ours.
        if self._results and not self._log.is_superseded():
            self._results.update(self._record)

    def offer(self, url: str) -> Download:
        """Read the values of model 0, and hold them until a site has said how its learner lays them out."""
        model = read_model(url, self._code or Path(), self._scratch, self.stopping)
        layout, is_local = Layout.of(model), SiteSettings.of(self._spec).is_local
        self._offered = {name: tensor for name, tensor in model.items() if not is_local(name)}
        return Download.of(f"offered-{content_id(0, model_crc32(layout, model))}", 0, layout, model)

    def adopt(self, site: str, layout: Layout) -> None:
        """Make model 0 of a site's upload. It is copied, because staging buffers are reused."""
        upload = {info.name: self.db[trained_key(info.name, 0).from_site(site)] for info in layout}
        offered, self._offered = self._offered, None
        if offered is None:
            self._install(layout, 0, {name: tensor.array().copy() for name, tensor in upload.items()})
        else:
            slots = {name: t.array().copy() for name, t in upload.items() if is_optimizer_state(name)}
            self._install(layout, 0, fitted(offered | slots, layout))

    def fold(self, round: int, site: str, weight: float) -> None:
        self._server_step.fold(self._known_layout(), round, site, weight)

    def combine(self, round: Round) -> str | None:
        """Make the round's model. If it can only be a copy of the one before, return the reason."""
        layout, model, note = self._known_layout(), self._model(round.number - 1), None
        try:
            moved, state = self._server_step.advance(layout, model, self._state, round)
        except Unusable as reason:
            note = f"The model is unchanged: {reason}"
        else:
            deltas, owed = narrow_to_codec(
                self._spec.compression, round.number, layout, moved, model, self._state.get(_RESIDUALS, {})
            )
            model, self._state = moved, state | ({_RESIDUALS: owed} if owed else {})
            self._deltas = Deltas(self._served_id, deltas)
        self._install(layout, round.number, model)
        return note

    def is_sound(self, tensor: StoredTensor, model_round: int) -> bool:
        """Whether a tensor that a site has made from this model may be used."""
        before = self.db.get(model_key(tensor.info.name, model_round)) if self.layout else tensor
        return is_sound(tensor.array(), before.array() if before and before.info.buffer else None)

    def commit(self, progress: Progress, now: float) -> CommitRecord:
        layout, slots = self._known_layout().without_optimizer_state(), self._model(progress.round)
        model = {info.name: slots.pop(info.name) for info in layout}
        state = self._state | ({_SITE_OPTIMIZER: slots} if slots else {})
        self._record = self._log.append(progress, self._spec, layout, model, now, state)
        return self._record

    def encode(self, record: CommitRecord) -> Download:
        """Deltas are not stored, so after a restart the sites that lack the model get it whole."""
        file, deltas = record.model, self._deltas
        self._served_id, self._deltas = file.content_id, None
        return Download.of(file.content_id, file.round, self._known_layout(), self._model(file.round), deltas)

    def serve(self, owner: str, round: int) -> Download:
        """A model for the cross-site evaluation."""
        layout = self._known_layout().without_optimizer_state()
        keys = {info.name: trained_key(info.name, round).from_site(owner) for info in layout}
        if owner not in (GLOBAL_BEST, GLOBAL_LAST):
            model = {name: self.db[key].array() for name, key in keys.items()}
        else:
            model = self._model(round) if round == self._round else self._log.read_best_model(layout)
        download = Download.of(
            f"{owner}/{content_id(round, model_crc32(layout, model))}", round, layout, model
        )
        self.db.discard(keys.values())
        return download

    def close(self) -> None:
        try:
            if self._results and not self._log.is_superseded():
                self._results.detach()
        except OSError as error:
            log.warning("The result files are still links into the store, so copy before editing: %s", error)

    def _install(self, layout: Layout, round: int, model: Mapping[str, Array]) -> None:
        self.layout, self._round = layout, round
        self.db.cache({model_key(i.name, round): StoredTensor.wrap(i, model[i.name]) for i in layout})
        self.db.clean_up()

    def _model(self, round: int) -> dict[str, Array]:
        return {info.name: self.db[model_key(info.name, round)].array() for info in self._known_layout()}

    def _known_layout(self) -> Layout:
        if self.layout is None:
            raise RuntimeError("there is no model yet")
        return self.layout
