"""Finds the tensors that have several names, as tied weights and a module that is registered twice do."""

import gc
import sys
from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from fedkeel.tensors.dtypes import Array, Model, as_bytes

_SAMPLE_SIZE = 16


def aliases_of(names: Collection[str], model: Model) -> dict[str, str]:
    """Find the other tensors that share memory with one of `names`, directly or through one another.

    The result maps each of them to a tensor with which it shares memory directly.
    """
    found: dict[str, str] = {}
    for group in _overlapping_groups(model):
        unvisited = [name for name in group if name in names]
        others = [name for name in group if name not in names]
        while unvisited and others:
            known = unvisited.pop()
            joined = [name for name in others if np.shares_memory(model[name], model[known])]
            found |= dict.fromkeys(joined, known)
            others = [name for name in others if name not in found]
            unvisited += joined
    return found


def copy_among(candidates: Model, originals: Model) -> Iterator[tuple[str, str]]:
    """Yield (candidate, original) for each pair of tensors that have the same bits.

    A tensor whose values are all the same, such as a counter, could be equal by chance, and is passed over.
    """
    by_sample: dict[object, list[str]] = {}
    for name, tensor in originals.items():
        by_sample.setdefault(_sample_key(tensor), []).append(name)
    for name, tensor in candidates.items():
        for original in by_sample.get(_sample_key(tensor), ()):
            is_equal = np.array_equal(as_bytes(tensor), as_bytes(originals[original]))
            if is_equal and tensor.size and (tensor != tensor.flat[0]).any():
                yield name, original


def _sample_key(tensor: Array) -> object:
    """Return a cheap key that equal tensors share, so that few pairs have to be compared in full."""
    return tensor.shape, tensor.flat[:_SAMPLE_SIZE].tobytes()


def _overlapping_groups(model: Model) -> Iterator[list[str]]:
    """Yield groups of tensors whose ranges of addresses overlap, so that not all pairs have to be tried."""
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


def tied_in_torch(model: Model) -> list[list[str]]:
    """Return the groups of names that are one tensor in a live torch module that has all the model's names.

    The model alone may not show these ties, because copies of a `state_dict`'s tensors share no memory.
    """
    torch = sys.modules.get("torch")
    if not torch:
        return []
    modules = [found for found in gc.get_objects() if issubclass(type(found), torch.nn.Module)]
    for module in modules:
        tensors = _tensors_of(module)
        if not tensors.keys() >= model.keys():
            continue
        names_by_tensor: dict[int, list[str]] = {}
        for name in model:
            names_by_tensor.setdefault(id(tensors[name]), []).append(name)
        tied = [names for names in names_by_tensor.values() if len(names) > 1]
        if tied:
            return tied
    return []


def _tensors_of(module: Any) -> dict[str, Any]:
    try:
        parameters = module.named_parameters(remove_duplicate=False)
        return dict([*parameters, *module.named_buffers(remove_duplicate=False)])
    except (AttributeError, TypeError):
        # The module is not fully constructed, or its class overrides these methods with other arguments.
        return {}
