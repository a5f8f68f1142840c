"""Carries out the jobs of `workflows/jobs.py`. The methods block, and the worker calls them one at a time."""

import threading
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fedkeel.aggregation.reducer import Unusable
from fedkeel.aggregator.downloads import Download, Downloads
from fedkeel.aggregator.models import Models
from fedkeel.aggregator.reducing import HeldUploads, RoundReducer
from fedkeel.aggregator.saving import Saver
from fedkeel.protocol.references import OFFERED, Reference
from fedkeel.rounds.workflow import Job
from fedkeel.spec.schema import FederationSpec
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.storage.records import model_crc32
from fedkeel.storage.sources import fitted, read_model
from fedkeel.tensors.bundle import Bundle, BundleLayout
from fedkeel.tensors.dtypes import Array, Model
from fedkeel.tensors.layout import Section, TensorInfo
from fedkeel.tensors.stored import MemoryRegion, OnDemand, StoredBundle, StoredTensor
from fedkeel.workflows.jobs import AdoptModel, Compute, Inputs, OfferModel, ServeModel, UpdateModel


@dataclass(kw_only=True)
class Jobs:
    """Runs a workflow's jobs.

    A job makes model 0, makes the next model, publishes a model for download, or calls a custom function.
    """

    spec: FederationSpec
    models: Models
    uploads: HeldUploads
    reducer: RoundReducer
    downloads: Downloads
    saver: Saver
    code: Path | None
    scratch: Path
    stopping: threading.Event = field(default_factory=threading.Event)
    """An event that, once set, breaks off the download of `initialModel`."""
    _initial_values: Model | None = None
    """The values of `initialModel`, until a site has said how its learner lays them out."""

    def run(self, job: Job) -> Any:
        match job:
            case OfferModel():
                return self._offer(job)
            case AdoptModel():
                return self._adopt(job)
            case UpdateModel():
                return self._update(job)
            case ServeModel():
                return self._serve(job)
            case Compute():
                return self._compute(job)
        raise RuntimeError(f"the aggregator cannot run a {type(job).__name__}")

    def _offer(self, job: OfferModel) -> Reference:
        model = read_model(job.url, self.code or Path(), self.scratch, self.stopping)
        settings = SiteSettings.of(self.spec)
        self._initial_values = {name: tensor for name, tensor in model.items() if not settings.is_local(name)}
        # Allocate this bundle outside the Staging pool. The pool would keep the memory for reuse, but later
        # models may have another size.
        return self._publish(OFFERED, 0, Bundle.of(Section.MODEL, model))

    def _adopt(self, job: AdoptModel) -> None:
        upload = self.uploads.take(job.site, job.order)
        layout = BundleLayout.of(upload)
        sections = {section: _section_of(upload, section) for section in layout.sections}
        if self._initial_values is not None:
            shared = {
                name: tensor for name, tensor in self._initial_values.items() if name not in job.local_tensors
            }
            sections[Section.MODEL] = fitted(shared, layout.sections[Section.MODEL])
            self._initial_values = None
        self.models.install(0, self.models.gather(layout, sections))

    def _update(self, job: UpdateModel) -> str | None:
        """Make the next model. If the updates are unusable, keep the last model and return the reason."""
        self.downloads.withdraw()
        round = job.reduction.round
        try:
            self._require_enough_updates()
            with np.errstate(over="ignore", invalid="ignore"):
                self.models.advance(round, self.reducer.finish(job.reduction), job.step)
        except Unusable as reason:
            self.reducer.discard()
            self.models.install(round, self.models.newest)
            return str(reason)
        return None

    def _require_enough_updates(self) -> None:
        # Central privacy adds noise even with no updates. An unchanged model would reveal that no site had
        # been sampled.
        if self.spec.central_privacy:
            return
        count = self.reducer.count
        minimum = self.spec.participation.min_results
        if count == 0:
            raise Unusable("no update had a weight above 0")
        if count < minimum:
            raise Unusable(f"minResults is {minimum}, and only {count} of the updates had a weight above 0")

    def _serve(self, job: ServeModel) -> Reference:
        self.downloads.withdraw()
        newest = self.models.newest
        model: Mapping[str, Array]
        if job.upload:
            model = _section_of(self.uploads.take(job.owner, job.upload), Section.MODEL)
        elif job.round == self.models.round:
            model = newest[Section.MODEL]
        else:
            model = self.saver.read_model(job.round)
        bundle = self.models.gather(newest.layout.only(Section.MODEL), {Section.MODEL: model})
        return self._publish(job.owner, job.round, bundle)

    def _compute(self, job: Compute) -> Any:
        totals = {}
        if job.reduction:
            reduced = self.reducer.finish(job.reduction)
            for info in reduced.infos:
                totals[info.name] = np.empty(info.shape, info.dtype)
                reduced.write(info, totals[info.name].reshape(-1))
        return job.function(Inputs(totals, self.saver.trees, self.code))

    def _publish(self, owner: str, round: int, bundle: Bundle) -> Reference:
        crc32 = model_crc32(bundle.layout.sections[Section.MODEL], bundle[Section.MODEL])
        return self.downloads.offer(
            Download.of(
                Reference(round, crc32, owner), StoredBundle(bundle.layout, MemoryRegion(bundle.buffer))
            )
        )


def _section_of(upload: Mapping[TensorInfo, StoredTensor], section: Section) -> Mapping[str, Array]:
    return OnDemand({info.name: tensor for info, tensor in upload.items() if info.section is section})
