"""A site's state, saved by round.

Each task names the last committed round in which the site saved state, and starts from that file.
A result that is lost or late therefore never advances the state.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal

from fedkeel.storage.folder import Folder
from fedkeel.storage.state_files import read_state, write_state

_FILE = re.compile(r"\w+/(\d+)\.safetensors.*")


class StateLost(Exception):
    """The state that a task names is not there."""


class SiteState:
    def __init__(self, folder: Path, kind: Literal["rounds", "residuals"]) -> None:
        """The learner's state is kept in `rounds`, and the upload codec's in `residuals`."""
        self._folder = Folder(folder)
        self._kind = kind

    def load(self, round: int) -> dict[str, Any]:
        if round == 0:
            return {}
        try:
            return read_state(self._folder.path(self._name(round)))
        except (OSError, ValueError):
            raise StateLost(
                f"StateLost: the state that this site saved in round {round} is missing or damaged in "
                f"{self._folder.root}; restore it (on Kubernetes, spec.learner.stateStorage keeps it)"
            ) from None

    def save(self, round: int, state: Mapping[str, Any], committed_round: int) -> None:
        """Keeps one file from before `committed_round`, in case the aggregator falls back a commit."""
        names = self._folder.names(self._kind)
        files = [(int(found[1]), found[0]) for found in map(_FILE.fullmatch, names) if found]
        spare = max((number for number, _ in files if number < committed_round), default=0)
        for number, name in files:
            if number not in (committed_round, spare):
                self._folder.delete(name)
        self._folder.put(self._name(round), lambda path: write_state(path, state))

    def _name(self, round: int) -> str:
        return f"{self._kind}/{round:08d}.safetensors"
