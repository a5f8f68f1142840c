"""`--fresh`: removes a stored run, and none of the files that the user may keep beside it."""

import contextlib
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from fedkeel.reports.tensorboard import EVENT_FILES, FOLDER
from fedkeel.spec.members import members
from fedkeel.spec.schema import FederationSpec
from fedkeel.storage.folder import Folder
from fedkeel.storage.records import Setup, StorageError, unseal
from fedkeel.storage.results import RESULT_FILES, STORE
from fedkeel.storage.store import KINDS, is_of_a_run

_LOG = "logs/aggregator.log"
"""Even a run that has committed nothing leaves this."""
_OF_THE_RUN = (*RESULT_FILES, f"{FOLDER}/{EVENT_FILES}", _LOG, "logs/worker-[0-9]*.log")
_OF_THE_CA = ("ca/tls.crt", "ca/tls.key")
_OF_A_SITE = ("sites/{}/state", "sites/{}/cache", "logs/site-{}.log", "invites/{}.invite")
_DISCARDED = ".discarded"


class NotOurs(Exception):
    """The message is a file in the store that no run has written."""


def discard_run(output: Path, spec: FederationSpec) -> None:
    """The commits go in one step, and last. So a removal that is cut short leaves no half of a history."""
    store = Folder(output / STORE)
    shutil.rmtree(store.path(_DISCARDED), ignore_errors=True)
    # File managers and network file systems leave hidden files anywhere.
    names = [name for kind in KINDS for name in store.names(kind) if "/." not in name]
    if foreign := [name for name in names if not is_of_a_run(name)]:
        raise NotOurs(store.path(foreign[0]))
    if not (names or (output / _LOG).exists()):
        return
    specs = [spec, *_stored_specs(store)]
    sites = {site for found in specs for site in members(found)}
    has_ca = any(found.certificate_seconds for found in specs)
    _delete(output, [*_OF_THE_RUN, *_OF_THE_CA * has_ca, *(p.format(s) for p in _OF_A_SITE for s in sites)])
    store.path(_DISCARDED).mkdir(parents=True)
    for kind in filter(store.exists, KINDS):
        store.path(kind).rename(store.path(f"{_DISCARDED}/{kind}"))
    shutil.rmtree(store.path(_DISCARDED))


def _stored_specs(store: Folder) -> Iterator[FederationSpec]:
    for name in store.names("setups"):
        # A damaged store is one reason to start again.
        with contextlib.suppress(OSError, ValueError, StorageError):
            yield FederationSpec.model_validate(Setup.model_validate(unseal(store.read(name))).spec)


def _delete(output: Path, patterns: Collection[str]) -> None:
    for path in [path for pattern in patterns for path in output.glob(pattern)]:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
