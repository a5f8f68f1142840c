"""Tells a run's processes whether the user is in the debugger.

The launcher makes a folder, and names it in the environment of the one site that is being debugged. The
processes agree through three files in it. Two of them are locks, which end with the process that holds them.

    prompt    The debugger locks it from when it stops the learner until the user continues or quits.
              Meanwhile the launcher prints nothing. At the prompt itself, it holds the debugger's process ID.
    wanted    The launcher locks it until the run is stopped. While both are locked, nothing ends the learner.
    quit      It exists once the user has quit the debugger. The launcher then stops the run.
"""

import fcntl
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Self

FOLDER_VARIABLE = "FEDKEEL_DEBUGGER_FOLDER"
STREAMS_VARIABLE = "FEDKEEL_DEBUGGER_STREAMS"
"""The descriptors of the launcher's standard input, output and error, which the site's process inherits."""
POLL_SECONDS = 0.05


@dataclass(frozen=True)
class DebugFolder:
    """The folder through which the debugger, the site's process and the launcher agree."""

    path: Path

    @classmethod
    def of_this_process(cls) -> Self | None:
        """Return the folder, or None if this process does not belong to a site that is being debugged."""
        path = os.environ.get(FOLDER_VARIABLE)
        return cls(Path(path)) if path else None

    @property
    def prompt(self) -> Path:
        return self.path / "prompt"

    @property
    def wanted(self) -> Path:
        return self.path / "wanted"

    @property
    def quit(self) -> Path:
        return self.path / "quit"

    def is_in_use(self) -> bool:
        """Return whether the user is in the debugger, and has not stopped the run."""
        with unless_locked(self.prompt) as is_free, unless_locked(self.wanted) as is_stopped:
            return not (is_free or is_stopped)


@contextmanager
def unless_locked(path: Path) -> Iterator[bool]:
    """Yield whether the file is free of locks. If it is, nobody can lock it during the block."""
    try:
        file = path.open("rb")
    except FileNotFoundError:
        yield True
        return
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            is_free = True
        except BlockingIOError:
            is_free = False
        yield is_free


def is_in_use() -> bool:
    """Return whether the user is in the debugger of this process's site."""
    folder = DebugFolder.of_this_process()
    return folder is not None and folder.is_in_use()


def wait_until_left() -> None:
    """Block while the user is in the debugger of this process's site."""
    while is_in_use():
        time.sleep(POLL_SECONDS)


def has_quit() -> bool:
    """Return whether the user has quit the debugger of this process's site."""
    folder = DebugFolder.of_this_process()
    return folder is not None and folder.quit.exists()
