"""Tensors that are read a block at a time, whether they lie in memory or in a scratch file."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Protocol, Self

import numpy as np

from fedkeel.tensors.bundle import BundleLayout
from fedkeel.tensors.dtypes import Array, Bytes, as_bytes
from fedkeel.tensors.layout import TensorInfo

BLOCK_ELEMENTS = 2**16
"""A block and its float64 temporaries fit in a core's cache, which doubles the speed of combining."""


class Region(Protocol):
    """Room for the bytes of some tensors."""

    def write(self, offset: int, data: Bytes) -> None: ...

    def read(self, offset: int, nbytes: int) -> Bytes:
        """Return the bytes, perhaps as a view. A view is valid only while the region itself is kept."""


class MemoryRegion:
    """A region in a buffer."""

    def __init__(self, buffer: Bytes) -> None:
        self._buffer = buffer

    def write(self, offset: int, data: Bytes) -> None:
        self._buffer[offset : offset + len(data)] = data

    def read(self, offset: int, nbytes: int) -> Bytes:
        return self._buffer[offset : offset + nbytes]


class FileRegion:
    """A region in a scratch file.

    The file is not mapped, because mapped pages count as the process's memory.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, offset: int, data: Bytes) -> None:
        done = 0
        while done < len(data):
            done += os.pwrite(self._file.fileno(), data[done:].data, offset + done)

    def read(self, offset: int, nbytes: int) -> Bytes:
        return np.frombuffer(os.pread(self._file.fileno(), nbytes, offset), np.uint8)


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """One tensor in a region."""

    info: TensorInfo
    region: Region
    offset: int = 0

    @classmethod
    def wrap(cls, info: TensorInfo, tensor: Array) -> Self:
        return cls(info, MemoryRegion(as_bytes(tensor)))

    def blocks(self, elements: int = BLOCK_ELEMENTS, first: int = 0) -> Iterator[tuple[slice, Array]]:
        """Yield the flattened elements in runs, each with its place."""
        dtype = self.info.dtype
        size = self.info.size
        for start in range(first, size, elements):
            count = min(elements, size - start)
            data = self.region.read(self.offset + start * dtype.itemsize, count * dtype.itemsize)
            yield slice(start, start + count), data.view(dtype)

    def array(self) -> Array:
        """The whole tensor: a view if it lies in memory, else a copy."""
        if isinstance(self.region, MemoryRegion):
            return (
                self.region.read(self.offset, self.info.nbytes).view(self.info.dtype).reshape(self.info.shape)
            )
        whole = np.empty(self.info.size, self.info.dtype)
        for place, block in self.blocks():
            whole[place] = block
        return whole.reshape(self.info.shape)


class OnDemand(Mapping[str, Array]):
    """A model whose tensors are read when they are looked up.

    Each lookup makes a new copy, so the caller may keep or change it although staging buffers are reused.
    """

    def __init__(self, tensors: Mapping[str, StoredTensor]) -> None:
        self._tensors = tensors

    def __getitem__(self, name: str) -> Array:
        return self._tensors[name].array().copy()

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


@dataclass(frozen=True)
class StoredBundle:
    """A bundle in a region, as one that has just been received is."""

    layout: BundleLayout
    region: Region

    def tensors(self) -> list[StoredTensor]:
        return [StoredTensor(info, self.region, self.layout.offset_of(info)) for info in self.layout]
