"""`--fresh`: removes a stored run, and none of the files that the user may keep beside it."""

import shutil
from pathlib import Path

from fedkeel.reports.tensorboard import EVENT_FILES, FOLDER
from fedkeel.storage.results import RESULT_FILES, STORE
from fedkeel.storage.store import KINDS

_PATTERNS = (
    *RESULT_FILES,
    f"{FOLDER}/{EVENT_FILES}",
    *(f"logs/{name}.log" for name in ("aggregator", "site-*", "worker-*")),
    *("sites/*/state", "sites/*/cache", "invites/*.invite", "ca/tls.crt", "ca/tls.key"),
)
_DISCARDED = ".discarded"


def discard_run(output: Path) -> None:
    """The commits go in one step, and last. So a removal that is cut short leaves no half of a history."""
    store = output / STORE
    kinds = [store / kind for kind in KINDS]
    shutil.rmtree(store / _DISCARDED, ignore_errors=True)
    if not any(kind.exists() for kind in kinds):
        return
    for path in [path for pattern in _PATTERNS for path in output.glob(pattern)]:
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    (store / _DISCARDED).mkdir()
    for kind in filter(Path.exists, kinds):
        kind.rename(store / _DISCARDED / kind.name)
    shutil.rmtree(store / _DISCARDED)
