"""A site's state, saved by round.

Each task names the last committed round in which the site saved state, and starts from that round's files.
A result that is lost or late therefore never advances the state.

Each part has a folder: `rounds` for the learner's own state, `residuals`, `local`, `optimizer` and `best`.
"""

import re
import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from fedkeel.protocol.tasks import Reason
from fedkeel.storage.folder import DRAFT, Folder, is_disk_full, try_link
from fedkeel.storage.state_files import read_state, write_state

STATE_LOST_ADVICE = "restore it, or raise the site's stateGeneration in the manifest to go on without it"
_FILE = re.compile(r"\w+/(\d+)\.safetensors.*")


class StateLost(Exception):
    """The state that a task names is not there."""

    def __init__(self, message: str, *, can_be_reset: bool) -> None:
        super().__init__(message)
        self.can_be_reset = can_be_reset


class DiskFull(Exception):
    """There is no disk space for the site's state."""


class SiteState:
    """Reads and writes the state files in one site's folder."""

    def __init__(self, folder: Path) -> None:
        self._folder = Folder(folder)

    def load(self, part: str, round: int, advice: str | None = None) -> dict[str, Any]:
        """Return one part as it was saved in a round.

        Pass `advice` for a part that a reset cannot replace. It goes into the error if the part is lost.
        """
        if round == 0:
            return {}
        try:
            return read_state(self._folder.path(file_name(part, round)))
        except (OSError, ValueError):
            message = (
                f"{Reason.STATE_LOST}: the state that this site saved in round {round} is missing or "
                f"damaged in {self._folder.root}; {advice or STATE_LOST_ADVICE}"
            )
            raise StateLost(message, can_be_reset=advice is None) from None

    def save(self, part: str, round: int, state: Mapping[str, Any] | None, committed_round: int) -> None:
        """Save one part for a round. With None, the part keeps what it had in `committed_round`.

        One file from before `committed_round` stays as a spare, in case the aggregator falls back a commit.
        """
        names = self._folder.names(part)
        files = [(int(found[1]), found[0]) for found in map(_FILE.fullmatch, names) if found]
        spare = max((number for number, _ in files if number < committed_round), default=0)
        for number, name in files:
            # Leave later rounds alone. If this process was frozen, a newer copy of the site has saved them.
            if number < round and number not in (committed_round, spare):
                self._folder.delete(name)
        old = self._folder.path(file_name(part, committed_round))

        def write(path: Path) -> None:
            if state is not None or not committed_round:
                write_state(path, state or {})
            elif not try_link(old, path):
                shutil.copyfile(old, path)

        try:
            self.put(file_name(part, round), write)
        except DiskFull:
            # Free space by deleting the drafts and the spare. A round that is done again needs a second file,
            # and its first file has to stay, because the upload that went with it may still be counted.
            for number, name in files:
                if number == spare or (number <= round and name.endswith(DRAFT)):
                    self._folder.delete(name)
            self.put(file_name(part, round), write)

    def put(self, name: str, write: Callable[[Path], object], *, only_if_absent: bool = False) -> None:
        place = self._folder.put_if_absent if only_if_absent else self._folder.put
        try:
            place(name, write)
        except OSError as error:
            if not is_disk_full(error):
                raise
            raise DiskFull(
                f"{Reason.DISK_FULL}: {self._folder.root} has no space for the site's state"
            ) from None


def file_name(part: str, round: int) -> str:
    return f"{part}/{round:08d}.safetensors"
