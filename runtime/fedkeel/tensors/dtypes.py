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
_ALL_BUT_THE_SIGN = 0x7FFF
_HALFWAY = 0x8000
"""The low 16 bits of a float32 that lies exactly between two bfloat16 values."""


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
    return dtype.kind == "f" or _is_bfloat16(dtype)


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
            return _all_finite(values)
        flat = values.reshape(-1)
        starts = range(0, values.size, _CHECKED_AT_ONCE)
        return all(_all_finite(flat[start : start + _CHECKED_AT_ONCE]) for start in starts)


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


def as_type(values: Array, dtype: DType) -> Array:
    """Return a flat array in this type, with the bits that `astype` gives. It is copied only if need be."""
    if values.dtype != np.float64 or not _is_bfloat16(dtype):
        return np.asarray(values, dtype)
    # Going through float32 is several times quicker. It can differ only where float32 rounds to a tie.
    narrow = values.astype(np.float32)
    result = narrow.astype(dtype)
    is_halfway = narrow.view(np.uint32).astype(np.uint16) == _HALFWAY
    doubtful = np.flatnonzero(is_halfway & (narrow != values))
    result[doubtful] = values[doubtful]
    return result


def as_bytes(tensor: Array) -> Bytes:
    """Return the tensor's bytes in C order. They are not copied if they already lie that way."""
    return np.ascontiguousarray(tensor).reshape(-1).view(np.uint8)


def _is_bfloat16(dtype: DType) -> bool:
    # Avoid dtype.name, which takes microseconds to work out.
    return dtype.type.__name__ == BFLOAT16


def _all_finite(floats: Array) -> bool:
    if floats.itemsize != 2 or not floats.size:
        return bool(np.isfinite(floats).all())
    # numpy tests 16-bit floats one by one. As integers, infinity and NaN are simply the largest magnitudes.
    infinity = np.array(np.inf, floats.dtype)
    bits = np.dtype(np.uint16).newbyteorder(floats.dtype.byteorder)
    return bool((floats.view(bits) & _ALL_BUT_THE_SIGN).max() < infinity.view(bits))
