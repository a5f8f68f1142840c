"""A model's names, types and shapes, and where each tensor lies when they share one buffer."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Self

from fedkeel import limits
from fedkeel.tensors.dtypes import DTYPE_NAMES, Array, Bytes, DType, Model, TensorError, dtype_named, is_float

ALIGNMENT = 8
"""The widest element. Tensors start at multiples of it, in buffers and on the wire."""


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

    def rows(self) -> list[tuple[str, str, tuple[int, ...], bool]]:
        return [(info.name, info.dtype_name, info.shape, info.buffer) for info in self]

    def __iter__(self) -> Iterator[TensorInfo]:
        return iter(self._infos.values())

    def __len__(self) -> int:
        return len(self._infos)

    def without_optimizer_state(self) -> "Layout":
        if OPTIMIZER not in self._infos:
            return self
        return Layout(info for info in self if not is_optimizer_state(info.name))

    def views(self, buffer: Bytes) -> Model:
        return {
            info.name: buffer[start : start + info.nbytes].view(info.dtype).reshape(info.shape)
            for info, start in zip(self, self.offsets.values(), strict=True)
        }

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
