"""Bounds the L2 norm of a whole update. Buffers are no part of it: they stay as they are."""

import math
from collections.abc import Iterable, Iterator

import numpy as np

from fedkeel.tensors.dtypes import Array, is_float
from fedkeel.tensors.layout import TensorInfo
from fedkeel.tensors.stored import StoredTensor


def is_trained(info: TensorInfo) -> bool:
    return is_float(info.dtype) and not info.buffer


def clipping_factor(pairs: Iterable[tuple[StoredTensor, Array]], clip_norm: float) -> float:
    """`pairs` has each trained tensor with the one received. A norm too large to compute gives 0."""
    with np.errstate(over="ignore", invalid="ignore"):
        # einsum adds on one thread, where a dot product would depend on their number.
        squares = (float(np.einsum("i,i", change, change)) for pair in pairs for _, change in _changes(*pair))
        norm = math.sqrt(sum(squares))
    return clip_norm / max(norm, clip_norm) if math.isfinite(norm) else 0.0


def add_change(total: Array, trained: StoredTensor, received: Array, factor: float) -> None:
    """`total` is flat, and float64."""
    for place, change in _changes(trained, received) if factor else ():
        total[place] += factor * change


def _changes(trained: StoredTensor, received: Array) -> Iterator[tuple[slice, Array]]:
    flat = received.reshape(-1)
    for place, block in trained.blocks():
        yield place, block.astype(np.float64) - flat[place].astype(np.float64)
