"""Nested state in a safetensors file: arrays as tensors, and the structure as JSON in the metadata."""

import json
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fedkeel.storage.records import FORMAT
from fedkeel.storage.tensor_files import read_tensors, write_tensors
from fedkeel.tensors.dtypes import Model, as_bytes
from fedkeel.tensors.trees import flatten, rebuild


def write_state(path: Path, state: Mapping[str, Any]) -> None:
    arrays: Model = {}
    tree = flatten(dict(state), arrays, "state")
    label = {"format": FORMAT, "crc32": _crc32(tree, arrays), "headerCrc32": _header_crc32(arrays)}
    write_tensors(path, arrays, ("state", json.dumps(label | {"tree": tree})))


def read_state(path: Path) -> dict[str, Any]:
    """Raise ValueError if the file is damaged."""
    arrays, metadata = read_tensors(path)
    header_crc32 = _header_crc32(arrays)
    match label := json.loads(metadata.get("state", "null")):
        # In format 1 the checksum of the header is optional.
        case {"crc32": crc32, "tree": tree} if (
            crc32 == _crc32(tree, arrays) and label.get("headerCrc32", header_crc32) == header_crc32
        ):
            state: dict[str, Any] = rebuild(tree, arrays)
            return state
    raise ValueError(f"the checksum of {path.name} does not match")


def _header_crc32(arrays: Model) -> int:
    return zlib.crc32(json.dumps(sorted((n, a.dtype.name, a.shape) for n, a in arrays.items())).encode())


def _crc32(tree: Any, arrays: Model) -> int:
    crc32 = zlib.crc32(json.dumps(tree).encode())
    for name in sorted(arrays):
        crc32 = zlib.crc32(as_bytes(arrays[name]).data, crc32)
    return crc32
