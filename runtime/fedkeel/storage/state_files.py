"""Nested state in a safetensors file: arrays as tensors, and the structure as JSON in the metadata."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedkeel.storage.tensor_files import read_tensors, write_tensors
from fedkeel.tensors.dtypes import Model, as_bytes
from fedkeel.tensors.trees import flatten, rebuild

_FORMAT = 1
"""State files have not changed since the first release."""


def write_state(path: Path, state: Mapping[str, Any]) -> None:
    arrays: Model = {}
    tree = flatten(dict(state), arrays, "state")
    label = {"format": _FORMAT, "crc32": _crc32(tree, arrays), "headerCrc32": _header_crc32(arrays)}
    write_tensors(path, arrays, ("state", json.dumps(label | {"tree": tree})))


def read_state(path: Path) -> dict[str, Any]:
    """Raise ValueError if the file is damaged."""
    arrays, metadata = read_tensors(path)
    label = json.loads(metadata.get("state", "null"))
    if not _is_intact(label, arrays):
        raise ValueError(f"the checksum of {path.name} does not match")
    state: dict[str, Any] = rebuild(label["tree"], arrays)
    return state


def _is_intact(label: Any, arrays: Model) -> bool:
    if not isinstance(label, dict) or not {"crc32", "tree"} <= label.keys():
        return False
    # Some files of the first release have no checksum of their header.
    if "headerCrc32" in label and label["headerCrc32"] != _header_crc32(arrays):
        return False
    return bool(label["crc32"] == _crc32(label["tree"], arrays))


def _header_crc32(arrays: Model) -> int:
    return zlib.crc32(json.dumps(sorted((n, a.dtype.name, a.shape) for n, a in arrays.items())).encode())


def _crc32(tree: Any, arrays: Model) -> int:
    crc32 = zlib.crc32(json.dumps(tree).encode())
    for name in sorted(arrays):
        crc32 = zlib.crc32(as_bytes(arrays[name]).data, crc32)
    return crc32
