"""Checks the values that a user's workflow returns, and puts them in the form in which they are stored."""

import json
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from fedkeel import limits
from fedkeel.tensors.dtypes import Model, is_float
from fedkeel.tensors.layout import Layout
from fedkeel.tensors.trees import flatten, rebuild


class BadValue(ValueError):
    """A workflow has returned something that cannot be stored. The message says what to change."""


def storable(value: object, name: str) -> dict[str, Any]:
    """Return a copy of a question or a state, exactly as it would come back from the store."""
    arrays: Model = {}
    tree = flatten(_as_mapping(value, name), arrays, name)
    _require_small(json.dumps(tree), name)
    if len(arrays) >= limits.MAX_TENSORS:
        raise BadValue(
            f"the {name} has {len(arrays):,} arrays; stack them into fewer than {limits.MAX_TENSORS:,}"
        )
    copy: dict[str, Any] = rebuild(tree, {key: array.copy() for key, array in arrays.items()})
    return copy


def split_result(result: object) -> tuple[str, Model]:
    """Return the text of result.json, and the tensors of result.safetensors.

    An array is named by the keys that lead to it, joined with dots.
    """
    arrays: Model = {}
    values = _without_arrays(_as_mapping(result, "result"), "", arrays)
    if arrays:
        # This refuses the names and types that a safetensors file cannot hold.
        Layout.of(arrays)
    text = json.dumps(values, indent=1) + "\n"
    _require_small(text, "result")
    return text, arrays


def _without_arrays(mapping: Mapping[Any, Any], prefix: str, arrays: Model) -> dict[str, Any]:
    values = {}
    for key, value in mapping.items():
        name = f"{prefix}{key}"
        if isinstance(value, np.ndarray) and value.ndim:
            if name in arrays:
                raise BadValue(f"two arrays of the result would both be named {name!r}; rename one")
            arrays[name] = np.array(value, value.dtype.newbyteorder("="), order="C")
        elif isinstance(value, Mapping) and value:
            # A dict that held nothing but arrays is left out.
            if inner := _without_arrays(value, f"{name}.", arrays):
                values[str(key)] = inner
        else:
            values[str(key)] = _json_value(value, name)
    return values


def _json_value(value: Any, name: str) -> Any:
    if isinstance(value, np.ndarray) and value.ndim:
        raise BadValue(f"{name!r} of the result has arrays in a list; stack them, or put them in a dict")
    if isinstance(value, np.ndarray | np.generic):
        value = float(value) if is_float(value.dtype) else value.item()
    if isinstance(value, float) and not math.isfinite(value):
        raise BadValue(f"{name!r} of the result is {value}, which JSON cannot hold; return None, or an array")
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [_json_value(item, name) for item in value]
    if isinstance(value, Mapping):
        return {str(key): _json_value(item, name) for key, item in value.items()}
    raise BadValue(f"{name!r} of the result is a {type(value).__name__}; return numpy arrays and JSON values")


def _as_mapping(value: object, name: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise BadValue(f"the {name} is a {type(value).__name__}; make it a dict")
    return value


def _require_small(text: str, name: str) -> None:
    if len(text) > limits.MAX_JSON_BYTES:
        raise BadValue(
            f"the {name} has {len(text):,} bytes of JSON, and the limit is {limits.MAX_JSON_BYTES:,}; "
            "put long lists in numpy arrays"
        )
