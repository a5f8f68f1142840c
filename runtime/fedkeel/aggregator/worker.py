"""Carries out the round machine's slow effects in one thread, so that the event loop goes on receiving."""

import asyncio
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from fedkeel.aggregation.custom import import_rule
from fedkeel.aggregation.reducer import Contribution
from fedkeel.aggregator.disk_space import DiskSpace
from fedkeel.aggregator.downloads import Downloads
from fedkeel.aggregator.jobs import Jobs
from fedkeel.aggregator.models import Models
from fedkeel.aggregator.reducing import HeldUploads, RoundReducer
from fedkeel.aggregator.saving import Saver
from fedkeel.aggregator.storage_wait import StorageWait
from fedkeel.protocol.references import Reference
from fedkeel.rounds.events import Reduce
from fedkeel.rounds.workflow import Commit, Job
from fedkeel.spec.schema import FederationSpec
from fedkeel.storage.folder import is_disk_full
from fedkeel.storage.records import CommitRecord
from fedkeel.storage.store import Store
from fedkeel.tensors.db import TensorDB
from fedkeel.tensors.staging import Staging

T = TypeVar("T")


class Worker:
    """Owns everything that holds tensors or touches the store."""

    def __init__(
        self,
        spec: FederationSpec,
        store: Store,
        staging: Staging,
        storage_wait: StorageWait,
        *,
        export: Path | None,
        code: Path | None,
    ) -> None:
        self.db = TensorDB()
        self.models = Models(spec, self.db, staging)
        self.uploads = HeldUploads(spec, self.db)
        self.downloads = Downloads()
        self.saver = Saver(spec, store, export, self.models)
        self._reducer = RoundReducer(spec, self.models, staging, code)
        self.disk_space = DiskSpace(spec, store, staging)
        self._jobs = Jobs(
            spec=spec,
            models=self.models,
            uploads=self.uploads,
            reducer=self._reducer,
            downloads=self.downloads,
            saver=self.saver,
            store=store,
            staging=staging,
            disk_space=self.disk_space,
            code=code,
        )
        self._staging = staging
        self._storage_wait = storage_wait
        self._thread = ThreadPoolExecutor(1, "worker")

    async def prepare(self) -> None:
        """Write the result files, take up a stored model, and import a custom rule.

        The rule is imported this early so that a mistake in it shows before any site has worked.
        """
        await self._call_waiting_for_storage(self.saver.export)
        if self.models.layout:
            await self._call_waiting_for_storage(self._take_up_stored_model)
        if entrypoint := self._jobs.spec.custom_rule:
            await self.call(lambda: import_rule(entrypoint, self._jobs.code))

    async def reduce(self, effect: Reduce) -> None:
        report = effect.report
        tensors = self.uploads.take(effect.site, report.order)
        contribution = Contribution(effect.site, report.weight, report.own_values, tensors)
        await self._call_waiting_for_storage(lambda: self._reducer.add(effect.reduction, contribution))

    async def run(self, job: Job) -> Any:
        return await self._call_waiting_for_storage(lambda: self._jobs.run(job))

    async def commit(
        self, commit: Commit, on_stored: Callable[[], None]
    ) -> tuple[CommitRecord, Reference | None]:
        """Store a commit. Return its record, and what it offers for download.

        `on_stored` is called in the worker's thread.
        """

        def store_and_offer() -> tuple[CommitRecord, Reference | None]:
            record = self.saver.commit(commit)
            on_stored()
            self._staging.free_unused_sizes()
            return record, self.offer_last_commit()

        return await self._call_waiting_for_storage(store_and_offer)

    def offer_last_commit(self) -> Reference | None:
        """Offer the last commit's download to the sites. This blocks, so call it through `call`."""
        download = self.saver.download()
        return self.downloads.offer(download) if download else None

    async def call(self, function: Callable[[], T]) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._thread, function)

    async def close(self) -> None:
        self._jobs.stopping.set()
        await self.call(self.saver.close)
        self._thread.shutdown()

    def _take_up_stored_model(self) -> None:
        if self.models.round < (self._jobs.spec.planned_rounds or 0):
            self.disk_space.warn_if_tight(self.models.newest.layout, is_resuming=True)
        self.models.move_to_staging()
        self.offer_last_commit()

    async def _call_waiting_for_storage(self, function: Callable[[], T]) -> T:
        return await self._storage_wait.retry(lambda: self.call(lambda: self._free_space_if_needed(function)))

    def _free_space_if_needed(self, write: Callable[[], T]) -> T:
        """Call `write`. If the disk is full, delete the files that only save time, and try once more."""
        try:
            return _releasing_regions(write)
        except OSError as error:
            if not is_disk_full(error):
                raise
        self._staging.sweep(everything=True)
        self.saver.prune()
        try:
            return _releasing_regions(write)
        except OSError:
            # Uploads and sites may need the space that this attempt took.
            self._staging.sweep(everything=True)
            raise


def _releasing_regions(write: Callable[[], T]) -> T:
    """Call `write`. If it fails, let go of the regions that it had, which its traceback would keep."""
    try:
        return write()
    except OSError as error:
        traceback.clear_frames(error.__traceback__)
        raise
