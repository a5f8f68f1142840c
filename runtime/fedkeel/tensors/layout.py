"""A model's names, types and shapes, and where each tensor lies when they share one buffer."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import Any, Self

import numpy as np

from fedkeel import limits
from fedkeel.tensors.dtypes import DTYPE_NAMES, Array, Bytes, DType, Model, TensorError, dtype_named, is_float

ALIGNMENT = 8
"""The size of the widest element. Tensors start at multiples of it, in buffers and on the wire."""

Rows = list[tuple[str, str, tuple[int, ...], bool]]
"""A layout as JSON can hold it: each tensor's name, type and shape, and whether it is a buffer."""


class Section(StrEnum):
    """The parts of a bundle. Two sections may use the same name for different tensors."""

    MODEL = "model"
    OPTIMIZER = "optimizer"
    """The state of the sites' optimizers, under `ContinueGlobal`."""
    QUESTION = "question"
    SUMS = "sums"
    FIGURES = "figures"
    """What an answer says about its own site. Unlike the sums, it is not added up."""
    MASKED = "masked"
    """An update or sums under secure aggregation, as one vector of words."""


def aligned(nbytes: int) -> int:
    return -(-nbytes // ALIGNMENT) * ALIGNMENT


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """Everything about a tensor except its values."""

    name: str
    dtype_name: str
    shape: tuple[int, ...]
    buffer: bool = False
    """Whether it is a statistic or a counter rather than a weight."""
    section: Section = Section.MODEL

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
    """The tensors of one section, and their places in a buffer.

    It keeps the order of the initial model, because learners may rely on the order of their dict.
    """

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
    def of(
        cls, model: Mapping[str, Array], buffers: Collection[str] = (), section: Section = Section.MODEL
    ) -> Self:
        infos = []
        for name, tensor in model.items():
            is_buffer = name in buffers or not is_float(tensor.dtype)
            infos.append(TensorInfo(name, tensor.dtype.name, tensor.shape, is_buffer, section))
        return cls(infos)

    @classmethod
    def from_rows(cls, rows: Iterable[Any], section: Section = Section.MODEL) -> Self:
        return cls(
            TensorInfo(name, dtype, tuple(shape), buffer, section) for name, dtype, shape, buffer in rows
        )

    def rows(self) -> Rows:
        return [(info.name, info.dtype_name, info.shape, info.buffer) for info in self]

    def __iter__(self) -> Iterator[TensorInfo]:
        return iter(self._infos.values())

    def __len__(self) -> int:
        return len(self._infos)

    @cached_property
    def fused(self) -> "Layout":
        """A layout that shows the same buffer as a few flat tensors, for work that treats all elements alike.

        Neighbours of one type and role become one tensor, under the first one's name. This saves time,
        because Python takes as long to handle a tensor as to move tens of kilobytes, and most tensors of most
        models are smaller than that.
        """
        return Layout(replace(run[0], shape=(sum(i.size for i in run),)) for run in self._runs.values())

    def covered_by(self, unit: TensorInfo) -> Sequence[TensorInfo]:
        """The tensors that a tensor of `fused` consists of. An ordinary tensor consists of itself."""
        if self._infos[unit.name] == unit:
            return [unit]
        return self._runs.get(unit.name, [unit])

    def views(self, buffer: Bytes) -> Model:
        return {name: np.ndarray(shape, dtype, buffer, start) for name, shape, dtype, start in self._places}

    def gather(self, model: Mapping[str, Array], buffer: Bytes) -> Bytes:
        """Copy a model that fits this layout into the buffer, and return the buffer."""
        with np.errstate(over="ignore"):
            for name, target in self.views(buffer).items():
                target[...] = model[name]
        return buffer

    def is_exactly(self, model: Mapping[str, Array]) -> bool:
        if model.keys() != self._infos.keys():
            return False
        return all(
            model[name].shape == shape and model[name].dtype == dtype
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
    def _places(self) -> list[tuple[str, tuple[int, ...], DType, int]]:
        return [(info.name, info.shape, info.dtype, self.offsets[info.name]) for info in self]


def _can_follow(info: TensorInfo, before: TensorInfo) -> bool:
    is_alike = info.dtype_name == before.dtype_name and info.buffer == before.buffer
    return is_alike and before.nbytes % ALIGNMENT == 0
