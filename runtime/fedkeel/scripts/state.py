"""Turns a script's state into arrays and JSON values, which a site can save, and back."""

import importlib
import json
import sys
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xxhash

from fedkeel.tensors import frameworks
from fedkeel.tensors.dtypes import Model, as_bytes
from fedkeel.tensors.trees import flatten

_FRAMEWORK = "fedkeel:framework"
"""This key marks a dict that stands for a framework's tensor."""
_CLASS = "fedkeel:class"
"""This key marks a dict that stands for a named tuple or a Counter."""


def to_plain(value: Any, path: str = "state") -> Any:
    """Return nested state with marked dicts in place of what a site cannot save as it is."""
    plain: Any
    if isinstance(value, Mapping):
        plain = {key: to_plain(item, f"{path}/{key}") for key, item in value.items()}
    elif isinstance(value, list | tuple):
        items = [to_plain(item, f"{path}/{place}") for place, item in enumerate(value)]
        plain = items if isinstance(value, list) else tuple(items)
    else:
        return _marked(path, value)
    # An optax state is made of named tuples, and MultiStepLR has a Counter.
    if isinstance(value, Counter) or (isinstance(value, tuple) and hasattr(value, "_make")):
        return {_CLASS: [type(value).__module__, type(value).__name__], "items": plain}
    return plain


def count_sharded(value: Any) -> int:
    if isinstance(value, Mapping):
        return sum(map(count_sharded, value.values()))
    if isinstance(value, list | tuple):
        return sum(map(count_sharded, value))
    return int(frameworks.is_sharded(value))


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
    if _CLASS in value:
        module, name = value[_CLASS]
        return _in_class(module, name, from_plain(value["items"], mesh))
    if _FRAMEWORK not in value:
        return {key: from_plain(item, mesh) for key, item in value.items()}
    # The script may import its framework only later, inside the loop.
    importlib.import_module(value[_FRAMEWORK])
    # The script may change what it is given, and the state before the first round is loaded many times.
    array = value["array"].copy()
    if value[_FRAMEWORK] == "jax":
        return frameworks.to_jax(array)
    if mesh is None or "shard_dims" not in value:
        return frameworks.to_torch(array)
    kinds = sys.modules["torch.distributed.tensor"]
    placements = [kinds.Replicate() if dim is None else kinds.Shard(dim) for dim in value["shard_dims"]]
    return frameworks.to_sharded(mesh, placements, array)


def _in_class(module: str, name: str, items: Any) -> Any:
    """Return the items as a named tuple or a Counter. One whose class is local to a function stays plain."""
    kind = getattr(sys.modules.get(module), name, None)
    if kind is Counter:
        return Counter(items)
    return kind._make(items) if kind and hasattr(kind, "_make") else items


def digest(plain: Any) -> str:
    arrays: Model = {}
    hashed = xxhash.xxh3_64(json.dumps(flatten(plain, arrays, "state")).encode())
    for array in arrays.values():
        hashed.update(as_bytes(array).data)
    return hashed.hexdigest()


def read_objects(objects: Sequence[Any]) -> list[Any]:
    """Return the state of the objects that a script keeps."""
    return [_state_of(kept) for kept in objects]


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
        state = from_plain(plain, mesh if mesh is not None else _mesh_of(kept))
        if isinstance(kept, np.random.Generator):
            kept.bit_generator.state = state
        elif hasattr(kept, "manual_seed"):
            kept.set_state(state)
        else:
            kept.load_state_dict(state)


def _mesh_of(kept: Any) -> Any:
    """Return the mesh of an optimizer's parameters. A script that gathers its own model shows no other."""
    parameters = (parameter for group in getattr(kept, "param_groups", ()) for parameter in group["params"])
    return next((found.device_mesh for found in parameters if frameworks.is_sharded(found)), None)
