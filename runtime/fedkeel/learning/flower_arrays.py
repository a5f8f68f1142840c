"""Converts between a model's named tensors and the lists of arrays that Flower's clients use.

A list has no names, so each tensor is named by its position: 00000, 00001 and so on. An ArrayRecord that is
made from a list names them 0, 1 and so on.
"""

from collections.abc import Collection, Iterable
from typing import Any

from fedkeel.tensors.dtypes import Array, Model, TensorError

NAMING_ADVICE = 'name in spec.initialModel a file of {f"{i:05d}": array for i, array in enumerate(arrays)}'


def numbered(arrays: Iterable[Array]) -> Model:
    return {f"{place:05d}": array for place, array in enumerate(arrays)}


def are_positions(names: Collection[str]) -> bool:
    """Return whether the names are the numbers from 0, in any order."""
    return all(map(str.isdecimal, names)) and sorted(map(int, names)) == list(range(len(names)))


def in_order(model: Model) -> Model:
    """Sort tensors that are named by position. A file from the safetensors library has 10 before 2."""
    if are_positions(model):
        return {name: model[name] for name in sorted(model, key=int)}
    return model


def by_position(model: Model) -> list[Array]:
    if not are_positions(model):
        raise TensorError(
            f"a Flower client takes arrays by position, which these names do not give; {NAMING_ADVICE}"
        )
    return list(in_order(model).values())


def named_like(model: Model, arrays: Any) -> Model:
    """Give the arrays that a client returned the names of those that it received."""
    if not hasattr(arrays, "__len__") or len(arrays) != len(model):
        raise TensorError(
            f"the Flower client did not return a list of {len(model)} arrays, like the one that it was given"
        )
    return dict(zip(in_order(model), arrays, strict=True))
