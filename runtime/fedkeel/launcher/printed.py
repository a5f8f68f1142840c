"""`--logs`: shows what the learners print, with their sites' names.

Each site's learner writes to a file of its own, which this follows. A pipe would make a learner wait for a
slow terminal, and fail its task if the launcher were killed.
"""

import asyncio
import contextlib
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NoReturn

from fedkeel.logs import printed_file
from fedkeel.text import printable

_POLL_SECONDS = 0.1
_SITES_PER_POLL = 1000
"""Looking at a file takes some microseconds, so each time that there are this many more, polls slow down."""
_READ_BYTES = 2**18
_COLOURS_AND_MOVES = re.compile(r"\x1b\[[0-?]*[ -/]*[@-~]")


class Printed:
    """Follows the sites' files from where they end now."""

    def __init__(self, folder: Path, sites: Sequence[str], say: Callable[[str], None]) -> None:
        self._files = {site: printed_file(folder, site) for site in sites}
        self._shown_bytes = {site: _size(file) for site, file in self._files.items()}
        self._width = max(map(len, sites), default=0)
        self._say = say

    async def follow(self) -> NoReturn:
        while True:
            self.show_new()
            await asyncio.sleep(_POLL_SECONDS * (1 + len(self._files) // _SITES_PER_POLL))

    def show_new(self, *, has_ended: bool = False) -> None:
        """Show the whole lines that have been printed. Once the run has ended, show a part of one too."""
        for site, file in self._files.items():
            size = _size(file)
            while self._shown_bytes[site] < size and (content := self._read(site, has_ended)):
                self._shown_bytes[site] += len(content)
                lines = content.decode(errors="replace").removesuffix("\n").split("\n")
                self._say("\n".join(f"{site:{self._width}} | {_as_text(line)}" for line in lines))
                # A learner may print faster than this can show, and the launcher has a run to follow.
                if not has_ended:
                    break

    def _read(self, site: str, has_ended: bool) -> bytes:
        with contextlib.suppress(OSError), self._files[site].open("rb") as file:
            file.seek(self._shown_bytes[site])
            content = file.read(_READ_BYTES)
            if b"\n" in content:
                return content[: content.rindex(b"\n") + 1]
            if has_ended or len(content) == _READ_BYTES:
                return content
        return b""


def _size(file: Path) -> int:
    try:
        return file.stat().st_size
    except OSError:
        return 0


def _as_text(line: str) -> str:
    """Remove what a terminal would act on. Of a progress bar that redraws itself, keep the last state."""
    last_state = _COLOURS_AND_MOVES.sub("", line).rstrip("\r").rpartition("\r")[2]
    return printable(last_state.expandtabs())
