"""A site's state, saved by round.

Each task names the last committed round in which the site saved state, and starts from that file.
A result that is lost or late therefore never advances the state.
"""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedkeel.storage.folder import Folder
from fedkeel.storage.records import FORMAT
from fedkeel.storage.tensor_files import read_tensors, write_tensors
from fedkeel.tensors.dtypes import DTYPE_NAMES, Model

_FILE = re.compile(r"rounds/(\d+)\.safetensors.*")


class StateLost(Exception):
    """The state that a task names is not there."""


class UnsavableState(ValueError):
    """The state holds something other than arrays and JSON values."""


class SiteState:
    def __init__(self, folder: Path) -> None:
        self._folder = Folder(folder)

    def load(self, round: int) -> dict[str, Any]:
        if round == 0:
            return {}
        try:
            arrays, metadata = read_tensors(self._folder.path(_name(round)))
            state: dict[str, Any] = _rebuild(json.loads(metadata["state"])["tree"], arrays)
        except (OSError, ValueError, KeyError):
            raise StateLost(
                f"StateLost: the state that this site saved in round {round} is missing or damaged in "
                f"{self._folder.root}; restore it (on Kubernetes, spec.learner.stateStorage keeps it)"
            ) from None
        return state

    def save(self, round: int, state: Mapping[str, Any], committed_round: int) -> None:
        """Keeps one file from before `committed_round`, in case the aggregator falls back a commit."""
        arrays: Model = {}
        label = json.dumps({"format": FORMAT, "tree": _flatten(dict(state), arrays, "state")})
        self._folder.put(_name(round), lambda path: write_tensors(path, arrays, ("state", label)))
        files = [
            (int(found[1]), found[0]) for found in map(_FILE.fullmatch, self._folder.names("rounds")) if found
        ]
        spare = max((number for number, _ in files if number < committed_round), default=0)
        for number, name in files:
            if number not in (round, committed_round, spare):
                self._folder.delete(name)


def _name(round: int) -> str:
    return f"rounds/{round:08d}.safetensors"


def _flatten(value: Any, arrays: Model, path: str) -> Any:
    """Containers become one-entry mappings that name their type, so tuples and integer keys survive."""
    if isinstance(value, np.ndarray | np.generic) and value.dtype.name in DTYPE_NAMES:
        name = str(len(arrays))
        arrays[name] = np.asarray(value)
        return {"array" if isinstance(value, np.ndarray) else "scalar": name}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        return {"dict": [[_flatten(x, arrays, f"{path}[{k!r}]") for x in (k, v)] for k, v in value.items()]}
    if isinstance(value, list | tuple):
        items = [_flatten(item, arrays, f"{path}[{i}]") for i, item in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}
    raise UnsavableState(
        f"{path} is a {type(value).__name__}; keep only numeric numpy arrays and JSON values"
    )


def _rebuild(node: Any, arrays: Model) -> Any:
    match node:
        case {"array": name}:
            return arrays[name]
        case {"scalar": name}:
            return arrays[name][()]
        case {"dict": pairs}:
            return {_rebuild(key, arrays): _rebuild(value, arrays) for key, value in pairs}
        case {"list": items}:
            return [_rebuild(item, arrays) for item in items]
        case {"tuple": items}:
            return tuple(_rebuild(item, arrays) for item in items)
    return node
