"""Checks that the store and the scratch folder have room for a run, before any site works on it."""

import errno
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedkeel.aggregator.disk_needs import DiskNeeds, disk_needs
from fedkeel.spec.schema import FederationSpec
from fedkeel.spec.storage import SCRATCH_LIMIT_VARIABLE
from fedkeel.storage.folder import Folder
from fedkeel.storage.store import Store
from fedkeel.tensors.bundle import BundleLayout
from fedkeel.tensors.staging import Staging

log = logging.getLogger(__name__)

_UNITS = (("TB", 10**12), ("GB", 10**9), ("MB", 10**6), ("kB", 10**3))


class TooLittleSpace(OSError):
    """A disk is too small for the run. It counts as full, so the run waits, and `strerror` says for what."""


@dataclass(frozen=True, kw_only=True)
class _Use:
    """What a run needs of one folder."""

    folder: Path
    purpose: str
    field: str
    """The field of the manifest that sets the size of the folder's volume on Kubernetes."""
    needed_bytes: int
    held_bytes: int
    """How much of the need the run's files take already."""


class DiskSpace:
    """Compares a run's needs with the disks that it has."""

    def __init__(self, spec: FederationSpec, store: Store, staging: Staging) -> None:
        self._spec = spec
        self._store = store
        self._staging = staging
        self.warnings: list[str] = []
        """Where the run may run out of space, although it can start."""

    def require_room_for(self, layout: BundleLayout) -> None:
        """Raise TooLittleSpace if a new run with this model cannot fit, and warn if it may not."""
        least = disk_needs(self._spec, layout, is_in_bucket=self._is_in_bucket, at_least=True)
        for uses in self._uses_by_disk(layout, least, is_resuming=False):
            if shortage := _shortage(uses, _available_bytes(uses)):
                raise TooLittleSpace(errno.ENOSPC, f"disk space: the run needs at least {shortage}")
        self.warn_if_tight(layout, is_resuming=False)

    def warn_if_tight(self, layout: BundleLayout, *, is_resuming: bool) -> None:
        self.warnings = [
            f"The run may need up to {shortage}" for shortage in self._worst_shortages(layout, is_resuming)
        ]
        for warning in self.warnings:
            log.warning("%s", warning)

    @property
    def _is_in_bucket(self) -> bool:
        return not isinstance(self._store, Folder)

    def _worst_shortages(self, layout: BundleLayout, is_resuming: bool) -> Iterator[str]:
        most = disk_needs(self._spec, layout, is_in_bucket=self._is_in_bucket)
        disks = self._uses_by_disk(layout, most, is_resuming=is_resuming)
        for uses in disks:
            if shortage := _shortage(uses, _available_bytes(uses)):
                yield shortage
        # Only some kubelets count nameless files towards a pod's limit, so the limit never stops a run.
        scratch = disks[0][-1]
        if shortage := _shortage([scratch], _scratch_limit_bytes()):
            yield shortage

    def _uses_by_disk(self, layout: BundleLayout, needs: DiskNeeds, *, is_resuming: bool) -> list[list[_Use]]:
        """Return the folders on each disk. The scratch folder is the last on the first disk."""
        # Resuming from a bucket has brought the last commit's files into the scratch folder.
        downloaded = needs.commit if self._is_in_bucket and is_resuming else 0
        budget_bytes = self._staging.budget_bytes
        in_memory = min(needs.scratch, budget_bytes) if layout.nbytes <= budget_bytes else 0
        scratch = _Use(
            folder=self._staging.scratch,
            purpose="scratch files",
            field="scratchSize",
            needed_bytes=needs.scratch - in_memory,
            held_bytes=self._staging.disk_bytes() + downloaded,
        )
        disks = {_disk_of(scratch.folder): [scratch]}
        if isinstance(self._store, Folder):
            store = _Use(
                folder=self._store.root,
                purpose="its store",
                field="size",
                needed_bytes=needs.store,
                held_bytes=_held_bytes(self._store),
            )
            disks.setdefault(_disk_of(store.folder), []).insert(0, store)
        return list(disks.values())


def capacity_bytes(staging: Staging) -> int | None:
    """The largest region that Staging could give if nothing else were on its disk, if that is known."""
    total_bytes = shutil.disk_usage(_nearest_existing(staging.scratch)).total
    return max(total_bytes, staging.budget_bytes) if total_bytes else None


def _shortage(uses: list[_Use], available_bytes: int | None) -> str | None:
    """If these needs exceed the room, return them with the room and the fix, in words."""
    if available_bytes is None or sum(use.needed_bytes for use in uses) <= available_bytes:
        return None
    uses = [use for use in uses if use.needed_bytes]
    needs = " and ".join(f"{_size(use.needed_bytes)} in {use.folder} for {use.purpose}" for use in uses)
    fields = " or ".join(f"spec.storage.{use.field}" for use in uses)
    return (
        f"{needs}, and has room for {_size(available_bytes)}; "
        f"free some space, or use a larger disk (on Kubernetes, raise {fields})"
    )


def _available_bytes(uses: list[_Use]) -> int | None:
    """The free space of these folders' disk, with what the run has taken of it already."""
    usage = shutil.disk_usage(_nearest_existing(uses[0].folder))
    # Some network file systems report no size at all.
    if not usage.total:
        return None
    return usage.free + sum(use.held_bytes for use in uses)


def _scratch_limit_bytes() -> int | None:
    return int(os.environ.get(SCRATCH_LIMIT_VARIABLE) or 0) or None


def _held_bytes(store: Folder) -> int:
    total = 0
    for name in store.scan("models"):
        with suppress(FileNotFoundError):
            total += store.path(name).stat().st_size
    return total


def _disk_of(folder: Path) -> int:
    return _nearest_existing(folder).stat().st_dev


def _nearest_existing(folder: Path) -> Path:
    """The store's folder is made only by the first commit."""
    return next(path for path in (folder, *folder.parents) if path.exists())


def _size(nbytes: int) -> str:
    """Put a size into words. They are rounded, so that the status does not change with every file."""
    for unit, unit_bytes in _UNITS:
        if nbytes >= unit_bytes:
            return f"{float(f'{nbytes / unit_bytes:.3g}'):g} {unit}"
    return f"{nbytes} bytes"
