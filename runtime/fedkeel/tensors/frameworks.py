"""Converts between numpy arrays and the tensors of torch and JAX.

The frameworks are looked up rather than imported. A process that holds one's tensors has imported it already.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np

from fedkeel.tensors.dtypes import BFLOAT16, Array, TensorError, dtype_named

Converter = Callable[[Array], Any]


def is_torch(value: object) -> bool:
    return _is_instance(value, "torch", "Tensor")


def is_sharded(value: object) -> bool:
    """Return whether this is a DTensor, of which each rank holds a part, as under FSDP."""
    return _is_instance(value, "torch.distributed.tensor", "DTensor")


def is_jax(value: object) -> bool:
    return _is_instance(value, "jax", "Array")


def is_tensor(value: object) -> bool:
    return isinstance(value, np.ndarray | np.generic) or is_torch(value) or is_jax(value)


def to_array(name: str, tensor: Any) -> Array:
    """Return any framework's tensor as an array, which shares its memory where it can.

    All ranks have to convert their sharded tensors, in the same order, because that gathers the parts.
    """
    if is_sharded(tensor):
        tensor = tensor.full_tensor()
    try:
        return to_numpy(tensor) if is_torch(tensor) else np.asarray(tensor)
    except (TypeError, RuntimeError) as error:
        raise TensorError(f"tensor {name!r} has no numpy form ({error}); make it dense and real") from None


def converter_to(example: Any) -> Converter:
    """Return a function that turns an array into a tensor of the example's kind. It holds no example."""
    if is_sharded(example):
        return partial(to_sharded, example.device_mesh, example.placements)
    if is_torch(example):
        return to_torch
    if is_jax(example):
        return to_jax
    return np.asarray


def to_numpy(tensor: Any) -> Array:
    torch = sys.modules["torch"]
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        # torch cannot hand this type to numpy, so its bits go across as integers.
        return cast(Array, tensor.view(torch.int16).numpy().view(dtype_named(BFLOAT16)))
    return cast(Array, tensor.numpy())


def to_torch(array: Array) -> Any:
    torch = sys.modules["torch"]
    # numpy works out a type's name anew each time, which takes longer than the conversion.
    if array.dtype.type.__name__ == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def to_sharded(mesh: Any, placements: Any, array: Array) -> Any:
    """Return this rank's part of an array that every rank holds whole. The ranks do not communicate."""
    distributed = sys.modules["torch.distributed.tensor"]
    whole = to_torch(array).to(mesh.device_type)
    replicated = distributed.DTensor.from_local(whole, mesh, [distributed.Replicate()] * mesh.ndim)
    return replicated.redistribute(mesh, placements)


def to_jax(array: Array) -> Any:
    return sys.modules["jax"].numpy.asarray(array)


def _is_instance(value: object, module: str, name: str) -> bool:
    return isinstance(value, getattr(sys.modules.get(module), name, ()))
