"""Reads many sites' tensors side by side, in so few elements at a time that memory stays bounded."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedkeel.aggregation.reducer import Contribution
from fedkeel.tensors.dtypes import Array, is_float
from fedkeel.tensors.layout import TensorInfo

_STACK_ELEMENTS = 2**18


def stacks(info: TensorInfo, updates: Sequence[Contribution]) -> Iterator[tuple[slice, Array]]:
    """Yield places in one flattened tensor, each with a new array that has a row per site."""
    elements = max(64, _STACK_ELEMENTS // len(updates))
    readers = [update.tensors[info].blocks(elements) for update in updates]
    for pieces in zip(*readers, strict=True):
        place, _ = pieces[0]
        yield place, np.stack([block for _, block in pieces])


def points(infos: Sequence[TensorInfo], updates: Sequence[Contribution]) -> Iterator[Array]:
    """Yield stacks of all floating-point tensors in float64, for working out distances between whole models.

    A buffer, such as an attention mask, may hold infinities. They count as 0.
    """
    for info in infos:
        if not is_float(info.dtype):
            continue
        for _, stack in stacks(info, updates):
            wide = stack.astype(np.float64)
            yield np.where(np.isfinite(wide), wide, 0) if info.buffer else wide


def squared_lengths(rows: Array) -> Array:
    # Use einsum, which adds in a fixed order. A matrix product's result would depend on the thread count.
    lengths: Array = np.einsum("ij,ij->i", rows, rows)
    return lengths
