"""The places where a run is shown: a plain stream, a terminal with a live line, and a notebook's cell."""

import html
import sys
from typing import Any

from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    SpinnerColumn,
    TextColumn,
    TimeElapsedColumn,
)
from rich.table import Column

from fedkeel.launcher.printing import Printer

_GAUGE_COLUMNS = 44
"""The width that the live line keeps for its spinner, bar, count and clock."""


class Screen(Printer):
    """Shows a run's lines, and nothing between them. Its subclasses also show the progress as it changes."""

    shows_progress = False

    def quote(self, text: str) -> None:
        """Show lines that learners have printed."""
        self.say(text)

    def show_progress(self, done: int, total: int | None, message: str) -> None:
        """Show how many rounds are done, and what the run is doing."""

    def end_progress(self) -> None:
        """Take away what `show_progress` has shown."""


def screen_of_this_process() -> Screen:
    """Return the screen that suits this process's standard output."""
    ipython = sys.modules.get("IPython")
    if ipython and hasattr(ipython.get_ipython(), "kernel"):
        return _NotebookScreen(sys.modules["IPython.display"].DisplayHandle())
    plain = Screen()
    return _TerminalScreen() if plain.out.is_interactive else plain


class _TerminalScreen(Screen):
    """Keeps a live line below the others."""

    shows_progress = True

    def __init__(self) -> None:
        super().__init__()
        width = max(10, self.out.width - _GAUGE_COLUMNS)
        message = Column(no_wrap=True, overflow="ellipsis", max_width=width)
        self._live = Progress(
            SpinnerColumn(),
            BarColumn(bar_width=16),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            TextColumn("{task.description}", markup=False, table_column=message),
            console=self.out,
            transient=True,
            # Under fedkeel.run, the streams are the user's program's.
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._task = self._live.add_task("", total=None)

    def show_progress(self, done: int, total: int | None, message: str) -> None:
        self._live.update(self._task, completed=done, total=total, description=message)
        self._live.start()

    def end_progress(self) -> None:
        self._live.stop()

    def write(self, text: str, style: str | None, is_error: bool) -> None:
        # While the live line is up, only its own console can print without tearing it.
        super().write(text, style, is_error and not self._live.live.is_started)


class _NotebookScreen(Screen):
    """Keeps a progress bar in the cell's output. It needs no widget, so every frontend can draw it."""

    shows_progress = True

    def __init__(self, handle: Any) -> None:
        super().__init__()
        self._handle = handle
        self._is_shown = False

    def show_progress(self, done: int, total: int | None, message: str) -> None:
        text = f"{done}/{total}  {message}" if total else message
        amount = f' value="{done}" max="{total}"' if total else ""
        forms = {"text/plain": text, "text/html": f"<progress{amount}></progress> {html.escape(text)}"}
        if self._is_shown:
            self._handle.update(forms, raw=True)
        else:
            self._handle.display(forms, raw=True)
            self._is_shown = True

    def end_progress(self) -> None:
        if self._is_shown:
            self._handle.update({"text/plain": "", "text/html": ""}, raw=True)
