"""Turns a script's state into arrays and JSON values, which a site can save, and back."""

import importlib
import json
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from fedkeel.tensors import frameworks
from fedkeel.tensors.dtypes import Model, as_bytes
from fedkeel.tensors.nesting import map_leaves
from fedkeel.tensors.trees import flatten

_FRAMEWORK = "fedkeel:framework"
"""This key marks a dict that stands for a framework's tensor."""


def to_plain(value: Any) -> Any:
    """Return nested state with a marked array in place of each tensor of torch or JAX."""
    return map_leaves("", value, _marked)


def _marked(path: str, leaf: Any) -> Any:
    if frameworks.is_jax(leaf):
        return {_FRAMEWORK: "jax", "array": frameworks.to_array(path, leaf)}
    if not frameworks.is_torch(leaf):
        return leaf
    marked: dict[str, Any] = {_FRAMEWORK: "torch", "array": frameworks.to_array(path, leaf)}
    if frameworks.is_sharded(leaf):
        marked["shard_dims"] = [getattr(placement, "dim", None) for placement in leaf.placements]
    return marked


def from_plain(value: Any, mesh: Any) -> Any:
    """Undo `to_plain`. A tensor that was sharded is sharded over the model's `mesh`, if there is one."""
    if isinstance(value, list | tuple):
        return type(value)(from_plain(item, mesh) for item in value)
    if not isinstance(value, Mapping):
        return value
    if _FRAMEWORK not in value:
        return {key: from_plain(item, mesh) for key, item in value.items()}
    # The script may import its framework only later, inside the loop.
    importlib.import_module(value[_FRAMEWORK])
    # The copy lets go of the message, which holds the model too.
    array = value["array"].copy()
    if value[_FRAMEWORK] == "jax":
        return frameworks.to_jax(array)
    if mesh is None or "shard_dims" not in value:
        return frameworks.to_torch(array)
    kinds = sys.modules["torch.distributed.tensor"]
    placements = [kinds.Replicate() if dim is None else kinds.Shard(dim) for dim in value["shard_dims"]]
    return frameworks.to_sharded(mesh, placements, array)


def digest(plain: Any) -> str:
    arrays: Model = {}
    hashed = xxhash.xxh3_64(json.dumps(flatten(plain, arrays, "state")).encode())
    for array in arrays.values():
        hashed.update(as_bytes(array).data)
    return hashed.hexdigest()


def read_objects(objects: Sequence[Any]) -> list[Any]:
    """Return the plain state of the objects that a script keeps."""
    return [to_plain(_state_of(kept)) for kept in objects]


def _state_of(kept: Any) -> Any:
    if isinstance(kept, np.random.Generator):
        return kept.bit_generator.state
    if hasattr(kept, "manual_seed"):
        return kept.get_state()
    if hasattr(kept, "load_state_dict"):
        return kept.state_dict()
    raise TypeError(
        f"keep has a {type(kept).__name__}, which has no load_state_dict and is no random generator of numpy "
        "or torch; return its state in Result.state instead"
    )


def load_objects(objects: Sequence[Any], states: Sequence[Any], mesh: Any) -> None:
    if len(objects) != len(states):
        raise ValueError(
            f"keep has {len(objects)} objects, and the site has saved {len(states)}; "
            "keep the same ones throughout a run, or raise the site's stateGeneration"
        )
    for kept, plain in zip(objects, states, strict=True):
        state = from_plain(plain, mesh)
        if isinstance(kept, np.random.Generator):
            kept.bit_generator.state = state
        elif hasattr(kept, "manual_seed"):
            kept.set_state(state)
        else:
            kept.load_state_dict(state)
