"""Python's debugger, made to share the terminal with a run."""

import fcntl
import functools
import os
import pdb
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from fedkeel.debugging.folder import FOLDER_VARIABLE, DebugFolder
from fedkeel.usercode import users_traceback


class Debugger(pdb.Pdb):
    """A pdb that holds the lock on the prompt, from when it stops until the user continues or quits.

    The ranks of a script share that lock, so they take turns at the terminal.
    """

    def __init__(self, folder: DebugFolder) -> None:
        super().__init__(nosigint=True)
        self._folder = folder
        self._lock = _open_once(folder.prompt)

    def examine(self, error: BaseException) -> None:
        """Show the error, and stop in the frame that raised it."""
        self._take_terminal()
        try:
            self.message(users_traceback(error).rstrip())
            self.message("Post mortem. 'continue' lets the task fail, and 'quit' stops the run.")
            self.reset()
            if error.__traceback__:
                self.interaction(None, error.__traceback__)
        finally:
            self._give_terminal_back()

    def interaction(self, *arguments: Any, **options: Any) -> None:
        self._take_terminal()
        if self._folder.quit.exists():
            self.set_quit()
            return
        with self._interruptible():
            super().interaction(*arguments, **options)

    def set_continue(self) -> None:
        super().set_continue()
        self._give_terminal_back()

    def set_quit(self) -> None:
        super().set_quit()
        self._folder.quit.touch()
        self._give_terminal_back()

    def _take_terminal(self) -> None:
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        os.ftruncate(self._lock, 0)

    def _give_terminal_back(self) -> None:
        fcntl.flock(self._lock, fcntl.LOCK_UN)

    @contextmanager
    def _interruptible(self) -> Iterator[None]:
        """Ask the launcher for Ctrl-C, which then cancels a line or a command instead of stopping the run."""
        if threading.current_thread() is not threading.main_thread():
            yield
            return
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        os.pwrite(self._lock, b"%d" % os.getpid(), 0)
        try:
            yield
        finally:
            os.ftruncate(self._lock, 0)
            signal.signal(signal.SIGINT, before)


def set_trace(*, header: str | None = None) -> None:
    """Stop in the caller. In a site that is being debugged, `breakpoint()` calls this."""
    debugger = Debugger(DebugFolder(Path(os.environ[FOLDER_VARIABLE])))
    if header:
        debugger.message(header)
    debugger.set_trace(sys._getframe(1))


@functools.cache
def _open_once(path: Path) -> int:
    """Return the process's one descriptor. Stepping onto a breakpoint would otherwise wait for itself."""
    return os.open(path, os.O_WRONLY)
