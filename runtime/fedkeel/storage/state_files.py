"""Nested state in a safetensors file: arrays as tensors, and the structure as JSON in the metadata."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedkeel.storage.tensor_files import open_tensors, read_tensors, write_tensors
from fedkeel.tensors.stored import Tensor, pieces
from fedkeel.tensors.trees import flatten, rebuild

_FORMAT = 1
"""State files have not changed since the first release."""


def write_state(path: Path, state: Mapping[str, Any]) -> None:
    arrays: dict[str, Tensor] = {}
    tree = flatten(dict(state), arrays, "state")
    label = {"format": _FORMAT, "crc32": _crc32(tree, arrays), "headerCrc32": _header_crc32(arrays)}
    write_tensors(path, arrays, ("state", json.dumps(label | {"tree": tree})))


def read_state(path: Path) -> dict[str, Any]:
    """Raise ValueError if the file is damaged."""
    return _checked_state(path, *read_tensors(path))


def open_state(path: Path) -> dict[str, Any]:
    """Return the state with a StoredTensor in place of each array. Raise ValueError if it is damaged."""
    return _checked_state(path, *open_tensors(path))


def reopen_state(path: Path) -> dict[str, Any]:
    """Do as `open_state` does for a file that this process has just written, without reading it all."""
    tensors, metadata = open_tensors(path)
    state: dict[str, Any] = rebuild(json.loads(metadata["state"])["tree"], tensors)
    return state


def _checked_state(path: Path, arrays: Mapping[str, Tensor], metadata: Mapping[str, str]) -> dict[str, Any]:
    label = json.loads(metadata.get("state", "null"))
    if not _is_intact(label, arrays):
        raise ValueError(f"the checksum of {path.name} does not match")
    state: dict[str, Any] = rebuild(label["tree"], arrays)
    return state


def _is_intact(label: Any, arrays: Mapping[str, Tensor]) -> bool:
    if not isinstance(label, dict) or not {"crc32", "tree"} <= label.keys():
        return False
    # Some files of the first release have no checksum of their header.
    if "headerCrc32" in label and label["headerCrc32"] != _header_crc32(arrays):
        return False
    return bool(label["crc32"] == _crc32(label["tree"], arrays))


def _header_crc32(arrays: Mapping[str, Tensor]) -> int:
    return zlib.crc32(json.dumps(sorted((n, a.dtype.name, a.shape) for n, a in arrays.items())).encode())


def _crc32(tree: Any, arrays: Mapping[str, Tensor]) -> int:
    crc32 = zlib.crc32(json.dumps(tree).encode())
    for name in sorted(arrays):
        for piece in pieces(arrays[name]):
            crc32 = zlib.crc32(piece.data, crc32)
    return crc32
