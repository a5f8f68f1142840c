"""Carries out the round machine's effects on tensors and storage.

The methods block, and are called from one worker thread. Only `is_sound` may be called from another.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedkeel.aggregation.weighted_mean import WeightedMean
from fedkeel.codec.tensor_codec import TensorCodec
from fedkeel.rounds.progress import Progress
from fedkeel.spec.schema import FederationSpec
from fedkeel.storage.commits import CommitLog, StoredRun
from fedkeel.storage.folder import Folder
from fedkeel.storage.records import CommitRecord
from fedkeel.storage.results import ResultFolder
from fedkeel.tensors.db import TensorDB
from fedkeel.tensors.dtypes import Array, is_finite
from fedkeel.tensors.key import model_key, trained_key
from fedkeel.tensors.layout import Layout
from fedkeel.tensors.stored import StoredTensor
from fedkeel.transport.chunks import pack


@dataclass(frozen=True)
class Download:
    """A committed model, encoded once for all sites."""

    model_id: str
    chunks: tuple[bytes, ...]


class ModelKeeper:
    def __init__(self, spec: FederationSpec, store: Path, export: Path | None) -> None:
        self._spec = spec
        self._log = CommitLog(Folder(store))
        self._results = export and ResultFolder(self._log.folder, export)
        self.db = TensorDB()
        self.codec = TensorCodec()
        self.layout: Layout | None = None

    def load(self) -> StoredRun | None:
        run = self._log.open()
        if run:
            self._install(run.layout, run.record.progress.round, run.model)
        if self._results:
            self._results.start(run)
        return run

    def adopt(self, site: str, layout: Layout) -> None:
        """Take a site's upload as model 0. It is copied, because staging buffers are reused."""
        upload = {info.name: self.db[trained_key(info.name, 0).from_site(site)] for info in layout}
        self._install(layout, 0, {name: tensor.array().copy() for name, tensor in upload.items()})

    def fold(self, round: int, site: str, weight: float) -> None:
        for info in self._known_layout():
            self.db.fold(trained_key(info.name, round), site, weight, WeightedMean)

    def combine(self, round: int, weights: Mapping[str, float]) -> str | None:
        """Make model `round`. If it can only be a copy of the one before, return the reason."""
        layout = self._known_layout()
        note = None if weights else "no update had a weight above 0"
        model = {}
        for info in layout if weights else ():
            mean = self.db.aggregate(trained_key(info.name, round), weights, WeightedMean)
            if mean is None:
                raise RuntimeError(f"a counted update has no tensor {info.name!r}")
            model[info.name] = mean.array()
            if not self.is_sound(mean, round):
                note = f"the mean of tensor {info.name!r} overflowed"
        self._install(layout, round, self._model(round - 1) if note else model)
        return note and f"The model is unchanged: {note}"

    def is_sound(self, tensor: StoredTensor, round: int) -> bool:
        """Whether a tensor for model `round` is finite. A buffer, such as a mask, may keep its infinities."""
        if all(is_finite(block) for _, block in tensor.blocks()):
            return True
        before = self.db.get(model_key(tensor.info.name, round - 1)) if round else tensor
        if before is None or not before.info.buffer:
            return False
        values = tensor.array()
        with np.errstate(invalid="ignore"):
            return bool((np.isfinite(values) | (values == before.array())).all())

    def commit(self, progress: Progress, now: float) -> CommitRecord:
        record = self._log.append(
            progress, self._spec, self._known_layout(), self._model(progress.round), now
        )
        if self._results:
            self._results.update(record)
        return record

    def encode(self, record: CommitRecord) -> Download:
        keys = [model_key(info.name, record.model.round) for info in self._known_layout()]
        encoded = [self.codec.compress(key, self.db[key]) for key in keys]
        return Download(record.model.content_id, tuple(pack(encoded)))

    def close(self) -> None:
        if self._results:
            self._results.detach()

    def _install(self, layout: Layout, round: int, model: Mapping[str, Array]) -> None:
        self.layout = layout
        self.db.cache({model_key(i.name, round): StoredTensor.wrap(i, model[i.name]) for i in layout})
        self.db.clean_up()

    def _model(self, round: int) -> dict[str, Array]:
        return {info.name: self.db[model_key(info.name, round)].array() for info in self._known_layout()}

    def _known_layout(self) -> Layout:
        if self.layout is None:
            raise RuntimeError("there is no model yet")
        return self.layout
