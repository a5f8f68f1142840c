"""Reads many sites' tensors side by side, in so few elements at a time that memory stays bounded."""

from collections.abc import Iterator, Sequence

import numpy as np

from fedkeel.tensors.dtypes import Array
from fedkeel.tensors.stored import StoredTensor

_STACK_ELEMENTS = 2**18

Models = Sequence[Sequence[StoredTensor]]
"""For each floating-point tensor, every site's copy in name order."""


def stacks(copies: Sequence[StoredTensor]) -> Iterator[tuple[slice, Array]]:
    """Yield places in the flattened tensor, each with a new array that has a row per site."""
    elements = max(64, _STACK_ELEMENTS // len(copies))
    for pieces in zip(*(copy.blocks(elements) for copy in copies), strict=True):
        yield pieces[0][0], np.stack([block for _, block in pieces])


def points(models: Models) -> Iterator[Array]:
    """Yield the whole models' coordinates in float64, for distances. A mask's infinities count as 0."""
    for copies in models:
        for _, stack in stacks(copies):
            wide = stack.astype(np.float64)
            yield np.where(np.isfinite(wide), wide, 0) if copies[0].info.buffer else wide


def squared_lengths(rows: Array) -> Array:
    # einsum adds in one order on one thread; a matrix product would depend on the number of threads.
    lengths: Array = np.einsum("ij,ij->i", rows, rows)
    return lengths
