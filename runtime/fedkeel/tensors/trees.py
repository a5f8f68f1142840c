"""Converts nested state to a JSON tree and a flat set of arrays, and back."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedkeel.tensors.dtypes import DTYPE_NAMES, Array, Model
from fedkeel.tensors.stored import StoredTensor, Tensor


class UnsavableState(ValueError):
    """The state holds something other than arrays and JSON values."""


def as_restored(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a copy of the state as it would come back from storage: plain containers, and nothing shared."""
    arrays: Model = {}
    tree = flatten(state, arrays, "state")
    restored: dict[str, Any] = rebuild(tree, {name: array.copy() for name, array in arrays.items()})
    return restored


def in_memory(state: Mapping[str, Any]) -> dict[str, Any]:
    """Return a state that was opened from a file, with each of its StoredTensors read into an array."""
    tensors: dict[str, Any] = {}
    tree = flatten(state, tensors, "state")
    loaded: dict[str, Any] = rebuild(tree, {name: _as_array(tensor) for name, tensor in tensors.items()})
    return loaded


def flatten(value: Any, arrays: dict[str, Any], path: str) -> Any:
    """Return `value` as a JSON tree, and put its arrays in `arrays`. `path` names the value in errors.

    A container becomes a one-entry mapping that names its type, so that tuples and integer keys survive.
    A StoredTensor counts as an array, and is not read.
    """
    if isinstance(value, StoredTensor):
        name = str(len(arrays))
        arrays[name] = value
        return {"array": name}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.name in DTYPE_NAMES:
        name = str(len(arrays))
        arrays[name] = np.asarray(value, value.dtype.newbyteorder("="))
        return {"array" if isinstance(value, np.ndarray) else "scalar": name}
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, Mapping):
        pairs = []
        for key, item in value.items():
            item_path = f"{path}[{key!r}]"
            pairs.append([flatten(key, arrays, item_path), flatten(item, arrays, item_path)])
        return {"dict": pairs}
    if isinstance(value, list | tuple):
        items = [flatten(item, arrays, f"{path}[{i}]") for i, item in enumerate(value)]
        return {"list" if isinstance(value, list) else "tuple": items}
    raise UnsavableState(
        f"{path} is a {type(value).__name__}; keep only numeric numpy arrays and JSON values"
    )


def rebuild(node: Any, arrays: Mapping[str, Tensor]) -> Any:
    """Return the value that `flatten` turned into this tree and these arrays."""
    match node:
        case {"array": name}:
            return arrays[name]
        case {"scalar": name}:
            return _as_array(arrays[name])[()]
        case {"dict": pairs}:
            return {rebuild(key, arrays): rebuild(value, arrays) for key, value in pairs}
        case {"list": items}:
            return [rebuild(item, arrays) for item in items]
        case {"tuple": items}:
            return tuple(rebuild(item, arrays) for item in items)
    return node


def _as_array(tensor: Tensor) -> Array:
    return tensor.array() if isinstance(tensor, StoredTensor) else tensor
