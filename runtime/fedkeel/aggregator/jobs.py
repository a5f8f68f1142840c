"""Carries out the jobs of `workflows/jobs.py`. The methods block, and the worker calls them one at a time."""

import threading
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from fedkeel.aggregation.reducer import Unusable
from fedkeel.aggregator.disk_space import DiskSpace
from fedkeel.aggregator.downloads import Download, Downloads
from fedkeel.aggregator.models import Models
from fedkeel.aggregator.reducing import HeldUploads, RoundReducer
from fedkeel.aggregator.saving import Saver
from fedkeel.protocol.references import OFFERED, Reference
from fedkeel.rounds.workflow import Job
from fedkeel.spec.schema import FederationSpec
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.storage.records import model_crc32
from fedkeel.storage.seals import seal
from fedkeel.storage.sources import fit, open_model
from fedkeel.storage.store import Store
from fedkeel.tensors.layout import Section
from fedkeel.tensors.staging import Staging
from fedkeel.tensors.stored import StoredBundle, StoredTensor
from fedkeel.workflows.jobs import (
    AdoptModel,
    Compute,
    Inputs,
    OfferModel,
    OfferQuestion,
    SealCohort,
    ServeModel,
    UpdateModel,
)


@dataclass(kw_only=True)
class Jobs:
    """Runs a workflow's jobs.

    A job makes model 0, makes the next model, publishes a model or a question, seals a cohort, or calls a
    function. One that meets a full disk has changed nothing, and can be run again.
    """

    spec: FederationSpec
    models: Models
    uploads: HeldUploads
    reducer: RoundReducer
    downloads: Downloads
    saver: Saver
    store: Store
    staging: Staging
    disk_space: DiskSpace
    code: Path | None
    stopping: threading.Event = field(default_factory=threading.Event)
    """An event that, once set, breaks off the download of `initialModel`."""
    _initial_file: dict[str, StoredTensor] | None = None
    """The tensors of `initialModel` until they are copied, so that a full disk costs no second download."""
    _initial_values: dict[str, StoredTensor] | None = None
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
            case OfferQuestion():
                return self.downloads.offer(Download.of_question(job.question, job.round))
            case SealCohort():
                return seal(self.store, job.step, job.proposal)
            case Compute():
                return self._compute(job)
        raise RuntimeError(f"the aggregator cannot run a {type(job).__name__}")

    def _offer(self, job: OfferModel) -> Reference:
        if self._initial_file is None:
            self._initial_file = open_model(job.url, self.code or Path(), self.staging.scratch, self.stopping)
        bundle = self._copy_of(self._initial_file)
        self._initial_file = None
        settings = SiteSettings.of(self.spec)
        model = bundle.section(Section.MODEL)
        self._initial_values = {name: tensor for name, tensor in model.items() if not settings.is_local(name)}
        return self._publish(OFFERED, 0, bundle)

    def _adopt(self, job: AdoptModel) -> None:
        """Make the upload itself model 0, with the values of `initialModel` written over it."""
        upload = self.uploads.peek(job.site, job.order)
        self.disk_space.require_room_for(upload.layout)
        if self._initial_values is not None:
            shared = {
                name: tensor for name, tensor in self._initial_values.items() if name not in job.local_tensors
            }
            fit(shared, into=upload.section(Section.MODEL))
            self._initial_values = None
        self.uploads.take(job.site, job.order)
        self.models.install(0, upload)

    def _update(self, job: UpdateModel) -> str | None:
        """Make the next model. If the updates are unusable, keep the last model and return the reason."""
        self.downloads.withdraw()
        round = job.reduction.round
        try:
            if job.is_abandoned:
                raise Unusable("the round was given up with abandonRound")
            self._require_enough_updates()
            with np.errstate(over="ignore", invalid="ignore"):
                self.models.advance(round, self.reducer.finish(job.reduction), job.step)
        except Unusable as reason:
            self.reducer.discard()
            self.models.install(round, self.models.newest)
            return str(reason)
        self.reducer.discard()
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
        if job.upload:
            bundle = StoredBundle.joining(self.uploads.take(job.owner, job.upload).values())
        elif job.round == self.models.round:
            bundle = StoredBundle.joining(self.models.newest.section(Section.MODEL).values())
        else:
            bundle = self._copy_of(self.saver.open_model(job.round))
        return self._publish(job.owner, job.round, bundle)

    def _compute(self, job: Compute) -> Any:
        totals = {}
        figures = {}
        if job.reduction:
            reduced = self.reducer.finish(job.reduction)
            for info in reduced.infos:
                totals[info.name] = np.empty(info.shape, info.dtype)
                reduced.write(info, totals[info.name].reshape(-1))
            figures = self.reducer.figures
            self.reducer.discard()
        return job.function(Inputs(totals, self.saver.trees, self.code, figures))

    def _copy_of(self, model: dict[str, StoredTensor]) -> StoredBundle:
        """Copy a model out of its file, which a user could overwrite while the sites download it."""
        return StoredBundle.joining(model.values()).copy(self.staging.allocate_own)

    def _publish(self, owner: str, round: int, bundle: StoredBundle) -> Reference:
        crc32 = model_crc32(bundle.layout.sections[Section.MODEL], bundle.section(Section.MODEL))
        return self.downloads.offer(Download.of(Reference(round, crc32, owner), bundle))
