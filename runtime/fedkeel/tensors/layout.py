"""A model's names, types and shapes, and where each tensor lies when they share one buffer."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np

from fedkeel import limits
from fedkeel.tensors.dtypes import DTYPE_NAMES, Array, Bytes, DType, Model, TensorError, dtype_named, is_float

ALIGNMENT = 8
"""The widest element. Tensors start at multiples of it, in buffers and on the wire."""

Rows = list[tuple[str, str, tuple[int, ...], bool]]
"""A layout as JSON can hold it: the fields of each TensorInfo."""

OPTIMIZER = "fedkeel:optimizer"
"""Starts the names under which the sites' shared optimizer state travels with the model, as buffers."""


def is_optimizer_state(name: str) -> bool:
    return name.startswith(OPTIMIZER)


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True, slots=True)
class TensorInfo:
    name: str
    dtype_name: str
    shape: tuple[int, ...]
    buffer: bool = False
    """A statistic or a counter rather than a weight."""

    def __post_init__(self) -> None:
        # safetensors keeps __metadata__ for itself.
        if not 0 < len(self.name.encode()) <= limits.MAX_TENSOR_NAME_BYTES or self.name == "__metadata__":
            raise TensorError(
                f"tensor {self.name!r:.80} needs another name: one of 1 to "
                f"{limits.MAX_TENSOR_NAME_BYTES} bytes that is not '__metadata__'"
            )
        if self.dtype_name not in DTYPE_NAMES:
            raise TensorError(
                f"tensor {self.name!r} has dtype {self.dtype_name:.40}; use {', '.join(DTYPE_NAMES)}"
            )
        if len(self.shape) > limits.MAX_TENSOR_RANK or math.prod(n for n in self.shape if n) >= 2**48:
            raise TensorError(f"tensor {self.name!r} has an impossible shape, {self.shape!s:.80}")

    @property
    def dtype(self) -> DType:
        return dtype_named(self.dtype_name)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


class Layout:
    """Keeps the order of the initial model, because learners may rely on the order of their dict."""

    def __init__(self, infos: Iterable[TensorInfo]) -> None:
        self._infos: dict[str, TensorInfo] = {}
        self.offsets: dict[str, int] = {}
        self.nbytes = 0
        for info in infos:
            if info.name in self._infos:
                raise TensorError(f"tensor {info.name!r} appears twice")
            self._infos[info.name] = info
            self.offsets[info.name] = self.nbytes
            self.nbytes += aligned(info.nbytes)
        if not 0 < len(self) <= limits.MAX_TENSORS:
            raise TensorError(f"a model has 1 to {limits.MAX_TENSORS} tensors, not {len(self)}")

    @classmethod
    def of(cls, model: Mapping[str, Array], buffers: Collection[str] = ()) -> Self:
        return cls(
            TensorInfo(name, tensor.dtype.name, tensor.shape, name in buffers or not is_float(tensor.dtype))
            for name, tensor in model.items()
        )

    @classmethod
    def from_rows(cls, rows: Iterable[Any]) -> Self:
        return cls(TensorInfo(name, dtype, tuple(shape), buffer) for name, dtype, shape, buffer in rows)

    def rows(self) -> Rows:
        return self._rows

    def __iter__(self) -> Iterator[TensorInfo]:
        return iter(self._infos.values())

    def __len__(self) -> int:
        return len(self._infos)

    def without_optimizer_state(self) -> "Layout":
        return self._without_optimizer_state if OPTIMIZER in self._infos else self

    @cached_property
    def fused(self) -> "Layout":
        """The same buffer as few flat tensors, for work that treats all elements alike.

        Neighbours of one type and role become one, under the first one's name. Handling a tensor costs as
        much as moving tens of kilobytes, and most tensors of most models are smaller than that.
        """
        return Layout(replace(run[0], shape=(sum(i.size for i in run),)) for run in self._runs.values())

    def covered_by(self, unit: TensorInfo) -> Sequence[TensorInfo]:
        """Our tensors that make up one of `fused`, or else one of our own."""
        return [unit] if self._infos[unit.name] == unit else self._runs.get(unit.name, [unit])

    def views(self, buffer: Bytes) -> Model:
        return {name: np.ndarray(shape, dtype, buffer, start) for name, shape, dtype, start in self._places}

    def gather(self, model: Mapping[str, Array], buffer: Bytes) -> Bytes:
        """Copy a model that fits into the buffer, and return that."""
        with np.errstate(over="ignore"):
            for name, target in self.views(buffer).items():
                target[...] = model[name]
        return buffer

    def is_exactly(self, model: Mapping[str, Array]) -> bool:
        return len(model) == len(self) and all(
            (tensor := model.get(name)) is not None and tensor.shape == shape and tensor.dtype == dtype
            for name, shape, dtype, _ in self._places
        )

    def require_names(self, names: Collection[str]) -> None:
        fix = "return exactly the tensors that were received"
        for name in self._infos:
            if name not in names:
                raise TensorError(f"tensor {name!r} is missing; {fix}")
        for name in names:
            if name not in self._infos:
                raise TensorError(f"tensor {name!r:.80} is not in the model; {fix}")

    def require_same(self, other: "Layout") -> None:
        self.require_names(other.offsets)
        for theirs in other:
            ours = self._infos[theirs.name]
            if (theirs.dtype_name, theirs.shape) != (ours.dtype_name, ours.shape):
                raise TensorError(
                    f"tensor {ours.name!r} is {theirs.dtype_name}{list(theirs.shape)}, "
                    f"but the model's is {ours.dtype_name}{list(ours.shape)}"
                )

    @cached_property
    def _runs(self) -> dict[str, list[TensorInfo]]:
        runs: list[list[TensorInfo]] = []
        for info in self:
            if runs and _can_follow(info, runs[-1][-1]):
                runs[-1].append(info)
            else:
                runs.append([info])
        return {run[0].name: run for run in runs}

    @cached_property
    def _rows(self) -> Rows:
        return [(info.name, info.dtype_name, info.shape, info.buffer) for info in self]

    @cached_property
    def _places(self) -> list[tuple[str, tuple[int, ...], DType, int]]:
        return [(info.name, info.shape, info.dtype, self.offsets[info.name]) for info in self]

    @cached_property
    def _without_optimizer_state(self) -> "Layout":
        return Layout(info for info in self if not is_optimizer_state(info.name))


def _can_follow(info: TensorInfo, before: TensorInfo) -> bool:
    return (
        (info.dtype_name, info.buffer) == (before.dtype_name, before.buffer)
        and is_optimizer_state(info.name) == is_optimizer_state(before.name)
        and before.nbytes % ALIGNMENT == 0
    )
