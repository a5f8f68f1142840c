"""`--debug SITE`: lends the terminal to one site's learner. `debugging/folder.py` has how that is agreed."""

import asyncio
import contextlib
import fcntl
import os
import signal
import termios
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from fedkeel.debugging.folder import (
    FOLDER_VARIABLE,
    POLL_SECONDS,
    STREAMS_VARIABLE,
    DebugFolder,
    unless_locked,
)
from fedkeel.launcher.screens import Screen
from fedkeel.spec.schema import Federation


def waiting_for_every_site(federation: Federation, warn: Callable[[str], None]) -> Federation:
    """Return the federation with no rule that would close a round while the user is in the debugger."""
    spec = federation.spec
    if not spec.participation.may_close_early:
        return federation
    warn("With --debug, rounds wait for every site: deadlineSeconds and closeAtFraction do not apply.")
    participation = spec.participation.model_copy(update={"deadline_seconds": None, "close_at_fraction": 1.0})
    return federation.model_copy(update={"spec": spec.model_copy(update={"participation": participation})})


class LentTerminal(Screen):
    """The terminal while a learner has it too. Lines are held back as long as the user is in the debugger."""

    def __init__(self, site: str, folder: Path, stack: ExitStack) -> None:
        super().__init__()
        self.site = site
        self._folder = DebugFolder(folder)
        self._held: deque[tuple[str, str | None, bool]] = deque()
        self._is_lent = True
        folder.mkdir()
        self._folder.prompt.touch()
        self._wanted = stack.enter_context(self._folder.wanted.open("w"))
        fcntl.flock(self._wanted, fcntl.LOCK_EX)
        self.streams = tuple(os.dup(descriptor) for descriptor in (0, 1, 2))
        for descriptor in self.streams:
            stack.callback(os.close, descriptor)
        self._modes = termios.tcgetattr(0) if os.isatty(0) else None
        self.environment = {
            FOLDER_VARIABLE: str(folder),
            STREAMS_VARIABLE: " ".join(map(str, self.streams)),
            "PYTHONBREAKPOINT": os.environ.get("PYTHONBREAKPOINT") or "fedkeel.debugging.prompt.set_trace",
        }
        """The variables that the site's process needs. It also has to inherit `streams`."""

    def write(self, text: str, style: str | None, is_error: bool) -> None:
        self._held.append((text, style, is_error))
        self._show_held()

    async def until_quit(self) -> None:
        """Show held lines whenever the debugger is left, and return once the user has quit it."""
        while not self._folder.quit.exists():
            self._show_held()
            await asyncio.sleep(POLL_SECONDS)

    def is_in_use(self) -> bool:
        return self._folder.is_in_use()

    def pass_interrupt(self) -> bool:
        """Pass Ctrl-C on to the debugger if it is at its prompt, and return whether it was."""
        if not (self.is_in_use() and (process_id := self._folder.prompt.read_text())):
            return False
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(process_id), signal.SIGINT)
        return True

    def allow_ending(self) -> None:
        """Let the site's process end its learner, even in the debugger."""
        fcntl.flock(self._wanted, fcntl.LOCK_UN)

    def take_back(self) -> None:
        """Show what was held back. Call this once the learner has ended."""
        if self._modes:
            # A debugger that is killed at its prompt leaves the terminal without echo.
            with contextlib.suppress(termios.error):
                termios.tcsetattr(0, termios.TCSANOW, self._modes)
        self._is_lent = False
        self._show_held()

    def _show_held(self) -> None:
        with unless_locked(self._folder.prompt) as is_free:
            while self._held and (is_free or not self._is_lent):
                super().write(*self._held.popleft())
