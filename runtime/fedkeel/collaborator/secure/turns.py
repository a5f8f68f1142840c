"""Has two copies of a site that share a state folder take turns.

State is saved by round. An aggregator could give the copies different tasks for one round, have one of them
pledge, and let the other overwrite the state that belongs to that pledge.
"""

import contextlib
import fcntl
from collections.abc import Iterator
from pathlib import Path

from fedkeel.collaborator.state import SiteState

LOCK = "masking.lock"


@contextlib.contextmanager
def sole_use_of(folder: Path) -> Iterator[None]:
    """Wait until no other process works in this state folder, and keep them out meanwhile."""
    path = folder / LOCK
    if not path.exists():
        with contextlib.suppress(FileExistsError):
            SiteState(folder).put(LOCK, Path.touch, only_if_absent=True)
    # Unlike flock's, this lock is not inherited by a learner's workers, so it ends with the process.
    with path.open("ab") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (BlockingIOError, PermissionError):
            print(f"Waiting for another copy of this site, which works in {folder}; end it if it is stuck")
            fcntl.lockf(file, fcntl.LOCK_EX)
        yield
