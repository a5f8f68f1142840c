"""Checks that the store and the scratch folder have room for a run, before any site works on it."""

import errno
import os
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from fedkeel.aggregator.disk_needs import disk_needs
from fedkeel.spec.schema import FederationSpec
from fedkeel.spec.storage import SCRATCH_LIMIT_VARIABLE
from fedkeel.storage.folder import Folder
from fedkeel.storage.store import Store
from fedkeel.tensors.bundle import BundleLayout
from fedkeel.tensors.staging import Staging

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

    def require_room_for(self, layout: BundleLayout, *, is_resuming: bool = False) -> None:
        """Raise TooLittleSpace unless a run with this model fits."""
        is_in_bucket = not isinstance(self._store, Folder)
        needs = disk_needs(self._spec, layout, is_in_bucket=is_in_bucket)
        # Resuming from a bucket has brought the last commit's files into the scratch folder.
        downloaded = needs.commit if is_in_bucket and is_resuming else 0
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
        for uses in disks.values():
            _require_at_most(uses, _available_bytes(uses))
        _require_at_most([scratch], _scratch_limit_bytes())


def capacity_bytes(staging: Staging) -> int | None:
    """The largest region that Staging could give if nothing else were on its disk, if that is known."""
    sizes = (shutil.disk_usage(_nearest_existing(staging.scratch)).total, _scratch_limit_bytes())
    known = list(filter(None, sizes))
    return max(min(known), staging.budget_bytes) if known else None


def _require_at_most(uses: list[_Use], available_bytes: int | None) -> None:
    if available_bytes is None or sum(use.needed_bytes for use in uses) <= available_bytes:
        return
    uses = [use for use in uses if use.needed_bytes]
    needs = " and ".join(f"{_size(use.needed_bytes)} in {use.folder} for {use.purpose}" for use in uses)
    fields = " or ".join(f"spec.storage.{use.field}" for use in uses)
    raise TooLittleSpace(
        errno.ENOSPC,
        f"disk space: the run needs {needs}, and has room for {_size(available_bytes)}; "
        f"free some space, or use a larger disk (on Kubernetes, raise {fields})",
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
