"""Carries out the round machine's effects on tensors and storage.

The methods block, and are called one at a time. Only `is_sound` and `take` may be called from another.
"""

import logging
import threading
from collections.abc import Callable, Collection, Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from fedkeel.aggregation.round import Round
from fedkeel.aggregation.server import ServerStep, Unusable, units
from fedkeel.aggregator.downloads import Deltas, Download, narrow_to_codec
from fedkeel.codec.tensor_codec import TensorCodec
from fedkeel.protocol.tasks import Kind, Order
from fedkeel.rounds.progress import Progress
from fedkeel.spec.members import members
from fedkeel.spec.schema import FederationSpec
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.status.history import GLOBAL_BEST, GLOBAL_LAST
from fedkeel.storage.commits import CommitLog, StoredRun
from fedkeel.storage.enrolments import raise_floors
from fedkeel.storage.folder import Folder, is_disk_full
from fedkeel.storage.records import CommitRecord, content_id, model_crc32
from fedkeel.storage.results import ResultFolder
from fedkeel.storage.sources import fitted, read_model
from fedkeel.storage.store import open_store
from fedkeel.tensors.db import TensorDB
from fedkeel.tensors.dtypes import Array, Bytes, Model, is_sound
from fedkeel.tensors.key import model_key, trained_key
from fedkeel.tensors.layout import Layout, is_optimizer_state
from fedkeel.tensors.staging import Staging
from fedkeel.tensors.stored import MemoryRegion, OnDemand, Region, StoredTensor, stored_tensors

log = logging.getLogger(__name__)
T = TypeVar("T")

_QUICK_BYTES, _QUICK_TENSORS = 2**21, 200
_RESIDUALS = "download"
_SITE_OPTIMIZER = "sites"
"""Stored apart from the model, so that a result file holds only what the learner can load."""


class ModelKeeper:
    def __init__(
        self,
        spec: FederationSpec,
        store: Path | str,
        scratch: Path,
        export: Path | None,
        code: Path | None,
        staging: Staging,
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
        self._buffer: Bytes = np.empty(0, np.uint8)
        """The newest model. It is never written to again, because downloads are cut from it."""
        self._staging = staging
        self._served_id = ""
        self._deltas: Deltas | None = None
        self.stopping = threading.Event()
        self.db = TensorDB()
        self.upload_codec = TensorCodec(spec.compression.upload)
        self.layout: Layout | None = None

    @cached_property
    def _server_step(self) -> ServerStep:
        return ServerStep(
            self._spec.aggregation, self._spec.central_privacy, self.db, self._staging, self._code
        )

    @property
    def is_quick(self) -> bool:
        """Whether folding, combining and encoding each cost less than handing them to a thread."""
        spec, layout = self._spec, self.layout
        if (
            layout is None
            or layout.nbytes > _QUICK_BYTES
            or spec.compression.download.is_lossy
            or spec.privacy
        ):
            return False
        return units(spec.aggregation, layout) is not layout and len(layout) <= _QUICK_TENSORS

    def prepare(self) -> None:
        """Raise RuleFailed now, rather than after a round, if a custom rule cannot be imported."""
        _ = self._server_step

    def load(self) -> StoredRun | None:
        run = self._log.open()
        if run:
            self._state = dict(run.state)
            slots = self._state.pop(_SITE_OPTIMIZER, {})
            layout = Layout([*run.layout, *(Layout.of(slots, slots) if slots else ())])
            self._install(layout, run.record.progress.round, self._gathered(layout, run.model | slots))
            self._record = run.record
        if self._export and isinstance(self._log.folder, Folder):
            self._results = ResultFolder(self._log.folder, self._export, run)
        return run

    def raise_floors(self) -> dict[str, int]:
        generations = {site: member.entry.generation for site, member in members(self._spec).items()}
        return raise_floors(self._log.folder, generations)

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
        # Not from staging, which would keep a buffer that may fit nothing else.
        buffer = layout.gather(model, np.empty(layout.nbytes, np.uint8))
        return Download.of(f"offered-{content_id(0, model_crc32(layout, model))}", 0, layout, buffer)

    def take(self, site: str, order: Order, layout: Layout, region: Region) -> None:
        """Hold a site's upload until it is wanted."""
        parts = units(self._spec.aggregation, layout) if order.kind is Kind.TRAIN else layout
        tensors = stored_tensors(parts, region)
        self.db.cache({trained_key(t.info.name, order.round).from_site(site): t for t in tensors})

    def adopt(self, site: str, layout: Layout, local_tensors: Collection[str]) -> None:
        """Make model 0 of a site's upload. The site keeps these `local_tensors` of `initialModel`."""
        keys = {info.name: trained_key(info.name, 0).from_site(site) for info in layout}
        model: Mapping[str, Array] = OnDemand({name: self.db[key] for name, key in keys.items()})
        self.db.discard(keys.values())
        offered, self._offered = self._offered, None
        if offered is not None:
            for name in local_tensors:
                offered.pop(name, None)
            model = fitted(offered | {name: model[name] for name in keys if is_optimizer_state(name)}, layout)
        self._install(layout, 0, self._gathered(layout, model))

    def fold(self, round: int, site: str, weight: float) -> None:
        # A float64 sum is as large as two updates, so with no more than that it would save nothing.
        if self._spec.site_count > 2:
            self._server_step.fold(self._known_layout(), self._buffer, round, site, weight)

    def combine(self, round: Round) -> str | None:
        """Make the round's model. If it can only be a copy of the one before, return the reason."""
        layout = self._known_layout()
        try:
            moved, self._state = self._advance(layout, round)
        except Unusable as reason:
            self._install(layout, round.number, self._buffer)
            return f"The model is unchanged: {reason}"
        self._install(layout, round.number, moved)
        return None

    def _advance(self, layout: Layout, round: Round) -> tuple[Bytes, dict[str, Any]]:
        moved, state = self._server_step.advance(layout, self._buffer, self._state, round)
        if not self._spec.compression.download.is_lossy:
            return moved, state
        model, base, owed = layout.views(moved), layout.views(self._buffer), self._state.get(_RESIDUALS, {})
        deltas, residuals = narrow_to_codec(self._spec.compression, round.number, layout, model, base, owed)
        self._deltas = Deltas(self._served_id, deltas)
        return moved, state | ({_RESIDUALS: residuals} if residuals else {})

    def is_sound(self, tensor: StoredTensor, model_round: int) -> bool:
        """Whether a tensor that a site has made from this model may be used."""
        before = self.db.get(model_key(tensor.info.name, model_round)) if self.layout else tensor
        return is_sound(tensor.array(), before.array() if before and before.info.buffer else None)

    def commit(self, progress: Progress, now: float) -> CommitRecord:
        """Also brings the result files up to date. After an OSError the call may be repeated."""
        if not (self._record and self._record.progress is progress):
            layout, slots = self._known_layout().without_optimizer_state(), self._model()
            model = {info.name: slots.pop(info.name) for info in layout}
            state = self._state | ({_SITE_OPTIMIZER: slots} if slots else {})
            self._record = self._log.append(progress, self._spec, layout, model, now, state)
        self.export()
        return self._record

    def with_room(self, write: Callable[[], T]) -> T:
        """If the disk is full, give up the room that was kept only to save time, and try once more."""
        try:
            return write()
        except OSError as error:
            if not is_disk_full(error):
                raise
        self._staging.sweep(everything=True)
        self.prune()
        return write()

    def prune(self) -> None:
        self._log.prune()

    def encode(self, record: CommitRecord) -> Download:
        """Deltas are not stored, so after a restart the sites that lack the model get it whole."""
        file, deltas = record.model, self._deltas
        self._served_id, self._deltas = file.content_id, None
        return Download.of(file.content_id, file.round, self._known_layout(), self._buffer, deltas)

    def serve(self, owner: str, round: int) -> Download:
        """A model for the cross-site evaluation."""
        layout = self._known_layout().without_optimizer_state()
        keys = {info.name: trained_key(info.name, round).from_site(owner) for info in layout}
        model: Mapping[str, Array]
        if owner not in (GLOBAL_BEST, GLOBAL_LAST):
            model = OnDemand({name: self.db[key] for name, key in keys.items()})
        else:
            model = self._model() if round == self._round else self._log.read_best_model(round, layout)
        buffer = self._gathered(layout, model)
        self.db.discard(keys.values())
        crc32 = model_crc32(layout, layout.views(buffer))
        return Download.of(f"{owner}/{content_id(round, crc32)}", round, layout, buffer)

    def close(self) -> None:
        try:
            if self._results and not self._log.is_superseded():
                self._results.detach()
        except OSError as error:
            log.warning("The result files are still links into the store, so copy before editing: %s", error)

    def _install(self, layout: Layout, round: int, buffer: Bytes) -> None:
        self.layout, self._round, self._buffer = layout, round, buffer
        self.db.cache(
            {model_key(t.info.name, round): t for t in stored_tensors(layout, MemoryRegion(buffer))}
        )
        self.db.clean_up()

    def _gathered(self, layout: Layout, model: Mapping[str, Array]) -> Bytes:
        return layout.gather(model, self._staging.memory(layout.nbytes))

    def _model(self) -> Model:
        return self._known_layout().views(self._buffer)

    def _known_layout(self) -> Layout:
        if self.layout is None:
            raise RuntimeError("there is no model yet")
        return self.layout
