"""The element types in which tensors travel and are stored, and checks of their values."""

from functools import cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Bytes = NDArray[np.uint8]
DType = np.dtype[Any]
Model = dict[str, Array]

BFLOAT16 = "bfloat16"
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
DTYPE_NAMES = ("float64", "float32", "float16", BFLOAT16, *_INTEGERS, "bool")
_CHECKED_AT_ONCE = 2**19


class TensorError(ValueError):
    """A tensor, or a set of them, is not what it has to be. The message names the tensor."""


@cache
def dtype_named(name: str) -> DType:
    if name != BFLOAT16:
        return np.dtype(name)
    # Importing this takes most of a second, in every process, so only a model that needs it pays.
    import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_float(dtype: DType) -> bool:
    # numpy does not count bfloat16 among the floats.
    return dtype.kind == "f" or dtype.name == BFLOAT16


def can_stand_for(given: DType, wanted: DType) -> bool:
    """Return whether a tensor of type `given` is accepted where the model has type `wanted`.

    Any float may stand for any other, since numpy widens them readily. No other type may differ.
    """
    return given.name == wanted.name or (is_float(given) and is_float(wanted))


def is_finite(values: Array) -> bool:
    if not is_float(values.dtype):
        return True
    with np.errstate(invalid="ignore"):
        if values.size <= _CHECKED_AT_ONCE or not values.flags.c_contiguous:
            return bool(np.isfinite(values).all())
        flat = values.reshape(-1)
        starts = range(0, values.size, _CHECKED_AT_ONCE)
        return all(np.isfinite(flat[start : start + _CHECKED_AT_ONCE]).all() for start in starts)


def is_sound(values: Array, buffer_before: Array | None) -> bool:
    """Return whether the values are finite, apart from infinities that a buffer had already.

    A buffer such as a mask may hold infinities. Pass its earlier values, or None if the tensor is no buffer.
    """
    if is_finite(values):
        return True
    if buffer_before is None:
        return False
    with np.errstate(invalid="ignore"):
        return bool((np.isfinite(values) | (values == buffer_before)).all())


def as_bytes(tensor: Array) -> Bytes:
    """Return the tensor's bytes in C order. They are not copied if they already lie that way."""
    return np.ascontiguousarray(tensor).reshape(-1).view(np.uint8)
