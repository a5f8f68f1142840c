"""Checks a model that the user's code returned. Each error says how to fix it."""

from collections.abc import Mapping

import numpy as np

from fedkeel.tensors.dtypes import Array, Model, TensorError, can_stand_for
from fedkeel.tensors.frameworks import is_tensor, to_array
from fedkeel.tensors.layout import Layout
from fedkeel.tensors.nesting import by_path


def require_fit(model: Model, layout: Layout) -> None:
    """Raise TensorError unless the model's names, shapes and types fit the layout."""
    if layout.is_exactly(model):
        return
    layout.require_names(model)
    for info in layout:
        name = info.name
        tensor = model[name]
        if tensor.shape != info.shape:
            raise TensorError(
                f"tensor {name!r} has shape {tensor.shape}, but the model's has {info.shape}; reshape it"
            )
        if not can_stand_for(tensor.dtype, info.dtype):
            raise TensorError(
                f"tensor {name!r} is {tensor.dtype.name}; convert it to the model's {info.dtype_name}"
            )


def to_model(value: object, source: str) -> Model:
    """Return a model, which may be nested, as a flat dict of plain numpy arrays. Otherwise as `to_arrays`."""
    if isinstance(value, Mapping) and not all(map(is_tensor, value.values())):
        value = by_path(value)
    return to_arrays(value, source)


def to_arrays(value: object, source: str) -> Model:
    """Return a dict of any framework's tensors as plain numpy arrays, or raise TensorError.

    `source` names the value in errors.
    """
    if not isinstance(value, Mapping):
        raise TensorError(f"{source} is a {type(value).__name__}; return a dict of name -> array")
    model = {}
    for name, tensor in value.items():
        if type(tensor) is np.ndarray and type(name) is str:
            model[name] = tensor
        else:
            model[name] = _tensor(name, tensor)
    return model


def _tensor(name: object, value: object) -> Array:
    if not isinstance(name, str):
        raise TensorError(f"a tensor is named {name!r}; use text for names")
    if not is_tensor(value):
        raise TensorError(
            f"tensor {name!r} is a {type(value).__name__}; return an array of numpy, torch or JAX"
        )
    return to_array(name, value)
