"""`--fresh`: replaces a stored run, and touches none of the files that the user may keep beside it.

Only a completed round shows that the learner, its data and the initial model are sound. So the old run is set
aside in a hidden folder until the new one has completed a round, and is put back if the new one fails before
that.

The hidden folder is renamed at each step, and its name says whether it holds a whole run, part of one, or
files to delete. If the launcher is killed at any point, the next one can therefore tidy up.
"""

import contextlib
import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from fedkeel.launcher.given_learner import FINGERPRINT_FILE
from fedkeel.reports.runs import TO_REPLACE
from fedkeel.reports.tensorboard import EVENT_FILES, FOLDER
from fedkeel.spec.members import members
from fedkeel.spec.schema import FederationSpec
from fedkeel.status.result_files import OF_EVERY_RUN
from fedkeel.storage.folder import Folder
from fedkeel.storage.records import StorageError, read_setup
from fedkeel.storage.results import STORE
from fedkeel.storage.sources import local_path
from fedkeel.storage.store import FOLDERS, is_run_file
from fedkeel.workflows.table import result_files_of

FAILED_LOGS = "logs/failed-fresh"
"""Where the logs of a new run go when the old one is put back."""

_AGGREGATOR_LOG = "logs/aggregator.log"
"""This file shows that a folder holds a run, even if the run has committed nothing."""
_RUN_PATTERNS = (
    *OF_EVERY_RUN,
    f"{FOLDER}/{EVENT_FILES}",
    _AGGREGATOR_LOG,
    "logs/worker-[0-9]*.log",
    FAILED_LOGS,
    TO_REPLACE,
    FINGERPRINT_FILE,
)
_CA_PATTERNS = ("ca/tls.crt", "ca/tls.key")
_SITE_PATTERNS = (
    "sites/{}/state",
    "sites/{}/cache",
    "logs/site-{}.log",
    "logs/printed-{}.log",
    "invites/{}.invite",
)


class CannotReplace(Exception):
    """The stored run cannot safely be replaced, and nothing has been deleted. The message says why."""


class OldRun:
    """The run that `--fresh` replaces in an output folder."""

    def __init__(self, output: Path, spec: FederationSpec) -> None:
        self._output = output
        self._spec = spec
        self.aside = output / ".replaced"
        """This folder holds the whole of the old run."""
        self._moving = output / ".moving"
        """This folder holds part of the old run, and the rest is in its usual place."""
        self._discarded = output / ".discarded"
        """This folder holds files that are being deleted."""

    def tidy_up(self) -> None:
        """Delete discarded files and put back a half-moved run, as a killed launcher may leave them."""
        shutil.rmtree(self._discarded, ignore_errors=True)
        if self._moving.exists():
            _merge(self._moving, self._output)

    def set_aside(self, code: Path) -> None:
        """Move the old run into the hidden folder. The new run's relative paths start from `code`."""
        self._require_unneeded(self._paths(), code)
        # If an earlier --fresh was stopped before it completed a round, the run to keep is the one that it
        # set aside, and not its own.
        self.put_back()
        paths = self._paths()
        self._require_unneeded(paths, code)
        self._move(paths, self._moving)
        if paths:
            self._moving.rename(self.aside)

    def put_back(self) -> bool:
        """Delete the new run, but for its logs, and return whether there was an old one to put back."""
        if not self.aside.exists():
            return False
        paths = self._paths()
        shutil.rmtree(self.aside / FAILED_LOGS, ignore_errors=True)
        (self.aside / FAILED_LOGS).mkdir(parents=True)
        for log in [path for path in paths if path.suffix == ".log"]:
            shutil.copy(log, self.aside / FAILED_LOGS)
        self._move(paths, self._discarded)
        self.aside.rename(self._moving)
        self.tidy_up()
        return True

    def discard(self) -> None:
        """Delete the old run, once the new one has completed a round."""
        if self.aside.exists():
            self.aside.rename(self._discarded)
            shutil.rmtree(self._discarded, ignore_errors=True)

    def _paths(self) -> list[Path]:
        """List the files and folders of the run that is in its usual place, with the commits first."""
        store = Folder(self._output / STORE)
        # File managers and network file systems leave hidden files anywhere.
        names = [name for subfolder in FOLDERS for name in store.names(subfolder) if "/." not in name]
        foreign = [name for name in names if not is_run_file(name)]
        if foreign:
            raise CannotReplace(
                f"{store.path(foreign[0])} is not of a run, so nothing was deleted; choose another --output"
            )
        if not (names or (self._output / _AGGREGATOR_LOG).exists() or self.aside.exists()):
            return []
        specs = [self._spec, *_stored_specs(store)]
        sites = {site for found in specs for site in members(found)}
        patterns = [f"{STORE}/{subfolder}" for subfolder in FOLDERS] + list(_RUN_PATTERNS)
        patterns += {name for found in specs for name in result_files_of(found)}
        patterns += [pattern.format(site) for pattern in _SITE_PATTERNS for site in sites]
        if any(found.certificate_seconds for found in specs):
            patterns += _CA_PATTERNS
        return [path for pattern in patterns for path in self._output.glob(pattern)]

    def _require_unneeded(self, paths: list[Path], code: Path) -> None:
        """Raise CannotReplace if the new run's code, initial model or config needs any of `paths`."""
        to_delete = {path.parent.resolve() / path.name for path in paths}
        output = self._output.resolve()
        # A learner that is given one of the run's folders may look for a model in it.
        holders = {folder for path in to_delete for folder in path.parents if folder.is_relative_to(output)}
        holders.discard(code.resolve())
        for field, needed in _inputs(self._spec, code):
            # Unlike Path.exists, this is simply false for text that cannot be a path.
            if not os.path.exists(needed):  # noqa: PTH110
                continue
            real = needed.resolve()
            # If the path is a symbolic link, both the link and its target have to survive.
            link = needed.parent.resolve() / needed.name
            if real in holders or not to_delete.isdisjoint([real, *real.parents, link]):
                raise CannotReplace(
                    f"{field} needs {needed}, where --fresh would delete the run's files, so nothing was "
                    "deleted; name a copy that is elsewhere, or choose another --output"
                )

    def _move(self, paths: list[Path], folder: Path) -> None:
        for path in paths:
            target = folder / path.relative_to(self._output)
            target.parent.mkdir(parents=True, exist_ok=True)
            shutil.move(path, target)


def _merge(source: Path, target: Path) -> None:
    """Move what is in `source` to the same places in `target`, where some of its folders may exist."""
    for path in list(source.iterdir()):
        if path.is_dir() and not path.is_symlink() and (target / path.name).is_dir():
            _merge(path, target / path.name)
        else:
            shutil.move(path, target / path.name)
    source.rmdir()


def _inputs(spec: FederationSpec, code: Path) -> Iterator[tuple[str, Path]]:
    """Yield each value in the manifest that may be a path, with the name of its field."""
    yield "the learner", code
    if spec.initial_model and (path := local_path(spec.initial_model.url, code)):
        yield "spec.initialModel.url", path
    configs = {"spec.learner.config": spec.learner.config}
    configs |= {f"spec.collaborators[{entry.name}].config": entry.config for entry in spec.collaborators}
    for field, config in configs.items():
        for place, text in _strings(config, field):
            yield place, code / text


def _strings(value: Any, place: str) -> Iterator[tuple[str, str]]:
    """Yield every string in a JSON value, with its place in the manifest."""
    if isinstance(value, str):
        yield place, value
    elif isinstance(value, dict):
        for key, inner in value.items():
            yield from _strings(inner, f"{place}.{key}")
    elif isinstance(value, list):
        for index, inner in enumerate(value):
            yield from _strings(inner, f"{place}[{index}]")


def _stored_specs(store: Folder) -> Iterator[FederationSpec]:
    """Yield the specs that the stored run was started with, which may name other sites than today's."""
    for name in store.names("setups"):
        # Damage must not stop --fresh, because a damaged store is one reason to use it.
        with contextlib.suppress(OSError, ValueError, StorageError):
            setup = read_setup(store.read(name))
            yield FederationSpec.model_validate(setup.spec)
