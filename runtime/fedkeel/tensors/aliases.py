"""Finds the tensors that have several names, as tied weights and a module that is registered twice do."""

from collections.abc import Collection, Iterator

import numpy as np

from fedkeel.tensors.dtypes import Array, Model, as_bytes

_SAMPLE = 16


def aliases_of(names: Collection[str], model: Model) -> dict[str, str]:
    """The other tensors that share memory with one of `names`, each with a tensor that it shares it with."""
    found: dict[str, str] = {}
    for neighbours in _neighbourhoods(model):
        unvisited = [name for name in neighbours if name in names]
        others = [name for name in neighbours if name not in names]
        while unvisited and others:
            known = unvisited.pop()
            joined = [name for name in others if np.shares_memory(model[name], model[known])]
            found |= dict.fromkeys(joined, known)
            others = [name for name in others if name not in found]
            unvisited += joined
    return found


def copy_among(candidates: Model, originals: Model) -> Iterator[tuple[str, str]]:
    """Yield the names of each candidate that has an original's bits, and of that original.

    A tensor whose values are all the same, such as a counter, could be equal by chance, and is passed over.
    """
    by_look: dict[object, list[str]] = {}
    for name, tensor in originals.items():
        by_look.setdefault(_look(tensor), []).append(name)
    for name, tensor in candidates.items():
        for original in by_look.get(_look(tensor), ()):
            is_equal = np.array_equal(as_bytes(tensor), as_bytes(originals[original]))
            if is_equal and tensor.size and (tensor != tensor.flat[0]).any():
                yield name, original


def _look(tensor: Array) -> object:
    return tensor.shape, tensor.flat[:_SAMPLE].tobytes()


def _neighbourhoods(model: Model) -> Iterator[list[str]]:
    """Groups of tensors whose ranges of addresses overlap, so that not all pairs have to be tried."""
    ranges = {name: _address_range(tensor) for name, tensor in model.items() if tensor.size}
    group: list[str] = []
    group_end = 0
    for name in sorted(ranges, key=ranges.__getitem__):
        start, end = ranges[name]
        if group and start >= group_end:
            yield group
            group = []
        group.append(name)
        group_end = max(group_end, end)
    yield group


def _address_range(tensor: Array) -> tuple[int, int]:
    first = tensor.ctypes.data
    spans = [stride * (length - 1) for stride, length in zip(tensor.strides, tensor.shape, strict=True)]
    lowest = first + sum(span for span in spans if span < 0)
    highest = first + sum(span for span in spans if span > 0)
    return lowest, highest + tensor.itemsize
