"""Nested state in a safetensors file: arrays as tensors, and the structure as JSON in the metadata."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from fedkeel.storage.records import FORMAT
from fedkeel.storage.tensor_files import read_tensors, write_tensors
from fedkeel.tensors.dtypes import DTYPE_NAMES, Model, as_bytes


class UnsavableState(ValueError):
    """The state holds something other than arrays and JSON values."""


def write_state(path: Path, state: Mapping[str, Any]) -> None:
    arrays: Model = {}
    tree = _flatten(dict(state), arrays, "state")
    write_tensors(
        path, arrays, ("state", json.dumps({"format": FORMAT, "crc32": _crc32(tree, arrays), "tree": tree}))
    )


def read_state(path: Path) -> dict[str, Any]:
    """Raise ValueError if the file is damaged."""
    arrays, metadata = read_tensors(path)
    match json.loads(metadata.get("state", "null")):
        case {"crc32": crc32, "tree": tree} if crc32 == _crc32(tree, arrays):
            state: dict[str, Any] = _rebuild(tree, arrays)
            return state
    raise ValueError(f"the checksum of {path.name} does not match")


def _crc32(tree: Any, arrays: Model) -> int:
    crc32 = zlib.crc32(json.dumps(tree).encode())
    for name in sorted(arrays):
        crc32 = zlib.crc32(as_bytes(arrays[name]).data, crc32)
    return crc32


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
