"""A site's state, saved by round.

Each task names the last committed round in which the site saved state, and starts from that file.
A result that is lost or late therefore never advances the state.
"""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedkeel.storage.folder import Folder
from fedkeel.storage.state_files import read_state, write_state

_FILE = re.compile(r"rounds/(\d+)\.safetensors.*")


class StateLost(Exception):
    """The state that a task names is not there."""


class SiteState:
    def __init__(self, folder: Path) -> None:
        self._folder = Folder(folder)

    def load(self, round: int) -> dict[str, Any]:
        if round == 0:
            return {}
        try:
            return read_state(self._folder.path(_name(round)))
        except (OSError, ValueError):
            raise StateLost(
                f"StateLost: the state that this site saved in round {round} is missing or damaged in "
                f"{self._folder.root}; restore it (on Kubernetes, spec.learner.stateStorage keeps it)"
            ) from None

    def save(self, round: int, state: Mapping[str, Any], committed_round: int) -> None:
        """Keeps one file from before `committed_round`, in case the aggregator falls back a commit."""
        self._folder.put(_name(round), lambda path: write_state(path, state))
        files = [
            (int(found[1]), found[0]) for found in map(_FILE.fullmatch, self._folder.names("rounds")) if found
        ]
        spare = max((number for number, _ in files if number < committed_round), default=0)
        for number, name in files:
            if number not in (round, committed_round, spare):
                self._folder.delete(name)


def _name(round: int) -> str:
    return f"rounds/{round:08d}.safetensors"
