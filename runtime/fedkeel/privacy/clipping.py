"""Bounds the L2 norm of a whole update. Buffers do not count towards the norm, and are left as they are."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from fedkeel.tensors.dtypes import Array, is_float
from fedkeel.tensors.layout import TensorInfo
from fedkeel.tensors.stored import StoredTensor, Tensor, places


def is_trained(info: TensorInfo) -> bool:
    return is_float(info.dtype) and not info.buffer


def clipping_factor(pairs: Iterable[tuple[StoredTensor, Tensor]], clip_norm: float) -> float:
    """Return the factor, at most 1, that brings the norm of an update's change within `clip_norm`.

    Each of `pairs` is a trained tensor and the tensor that the site received. If the norm is too large to
    compute, the factor is 0.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        norm = math.sqrt(sum(_squared_norms(pairs)))
    if not math.isfinite(norm):
        return 0.0
    return clip_norm / max(norm, clip_norm)


def add_change(total: Array, trained: StoredTensor, received: Array, factor: float) -> None:
    """Add `factor` * (trained - received) to `total`, which is a flat float64 array."""
    # A factor of 0 marks a change that may be infinite, and their product would be NaN.
    if not factor:
        return
    for place, change in _changes(trained, received):
        total[place] += factor * change


def change_at(place: slice, trained: StoredTensor, received: Tensor) -> Array:
    """Return one block of trained - received, in float64. `received` is flat."""
    change: Array = trained[place].astype(np.float64) - received[place].astype(np.float64)
    return change


def _squared_norms(pairs: Iterable[tuple[StoredTensor, Tensor]]) -> Iterator[float]:
    for trained, received in pairs:
        for _, change in _changes(trained, received):
            # einsum adds on one thread. A dot product's rounding would depend on the number of threads.
            yield float(np.einsum("i,i", change, change))


def _changes(trained: StoredTensor, received: Tensor) -> Iterator[tuple[slice, Array]]:
    """Yield trained - received in float64, a block at a time, each with its place in the flat tensor."""
    flat = received if isinstance(received, StoredTensor) else received.reshape(-1)
    for place in places(trained.info.size):
        yield place, change_at(place, trained, flat)
