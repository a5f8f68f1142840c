"""Tensors that are read and written a block at a time, whether they lie in memory or in a file."""

import bisect
import errno
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import IO, Protocol, Self

import numpy as np

from fedkeel.tensors.bundle import Bundle, BundleLayout
from fedkeel.tensors.dtypes import Array, Bytes, DType, as_bytes, is_sound
from fedkeel.tensors.layout import Section, TensorInfo, aligned

BLOCK_ELEMENTS = 2**16
"""A block and its float64 temporaries fit in a core's cache, which doubles the speed of combining."""
_PIECE_BYTES = 2**20
"""How much is read at once for copying or for a checksum."""


class Region(Protocol):
    """Room for the bytes of some tensors. Several threads may use it at once."""

    def write(self, offset: int, data: Bytes) -> None: ...

    def read(self, offset: int, nbytes: int) -> Bytes:
        """Return the bytes, as a view if they lie in memory and otherwise as a copy."""


Allocate = Callable[[int], Region]
"""Returns a region of this many bytes."""


class MemoryRegion:
    """A region in a buffer."""

    def __init__(self, buffer: Bytes) -> None:
        self._buffer = buffer

    def write(self, offset: int, data: Bytes) -> None:
        self._buffer[offset : offset + len(data)] = data

    def read(self, offset: int, nbytes: int) -> Bytes:
        return self._buffer[offset : offset + nbytes]


class FileRegion:
    """A region in a file.

    The file is not mapped, because mapped pages count as the process's memory.
    """

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def write(self, offset: int, data: Bytes) -> None:
        done = 0
        while done < len(data):
            done += os.pwrite(self._file.fileno(), data[done:].data, offset + done)

    def read(self, offset: int, nbytes: int) -> Bytes:
        data = np.empty(nbytes, np.uint8)
        done = 0
        while done < nbytes:
            count = os.preadv(self._file.fileno(), [data[done:].data], offset + done)
            if not count:
                raise OSError(errno.EIO, "a file was cut short while it was in use")
            done += count
        return data


def places(size: int, elements: int = BLOCK_ELEMENTS) -> Iterator[slice]:
    """Yield the place of each block in a flat tensor of this size."""
    for start in range(0, size, elements):
        yield slice(start, min(start + elements, size))


@dataclass(frozen=True, slots=True)
class StoredTensor:
    """One tensor in a region. It is indexed like a flat array, with slices such as those of `places`."""

    info: TensorInfo
    region: Region
    offset: int = 0

    @classmethod
    def wrap(cls, info: TensorInfo, tensor: Array) -> Self:
        return cls(info, MemoryRegion(as_bytes(tensor)))

    @property
    def dtype(self) -> DType:
        return self.info.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return self.info.shape

    def __getitem__(self, place: slice) -> Array:
        dtype = self.info.dtype
        start = self.offset + place.start * dtype.itemsize
        return self.region.read(start, (place.stop - place.start) * dtype.itemsize).view(dtype)

    def __setitem__(self, place: slice, values: Array) -> None:
        dtype = self.info.dtype
        self.region.write(self.offset + place.start * dtype.itemsize, as_bytes(np.asarray(values, dtype)))

    def blocks(self, elements: int = BLOCK_ELEMENTS) -> Iterator[tuple[slice, Array]]:
        """Yield the flattened elements in runs, each with its place."""
        for place in places(self.info.size, elements):
            yield place, self[place]

    def array(self) -> Array:
        """The whole tensor: a view if it lies in memory, else a copy."""
        return self[0 : self.info.size].reshape(self.info.shape)

    def fill(self, source: "StoredTensor") -> None:
        """Copy in the values of a tensor of the same size, and convert them to this one's type."""
        for place, block in source.blocks(_PIECE_BYTES // source.dtype.itemsize):
            self[place] = block

    def is_sound(self, buffer_before: "StoredTensor | None") -> bool:
        """Return what `dtypes.is_sound` says of the whole tensor."""
        for place, block in self.blocks():
            if not is_sound(block, buffer_before[place] if buffer_before else None):
                return False
        return True


Tensor = Array | StoredTensor


def pieces(tensor: Tensor) -> Iterator[Bytes]:
    """Yield a tensor's bytes in C order, so few at a time that they stay in the cache."""
    if isinstance(tensor, StoredTensor):
        for piece in places(tensor.info.nbytes, _PIECE_BYTES):
            yield tensor.region.read(tensor.offset + piece.start, piece.stop - piece.start)
    else:
        content = as_bytes(tensor)
        for piece in places(len(content), _PIECE_BYTES):
            yield content[piece]


def allocate_tensors(infos: Iterable[TensorInfo], allocate: Allocate) -> list[StoredTensor]:
    """Return room for these tensors, all in one region. Their names need not differ."""
    starts = []
    nbytes = 0
    for info in infos:
        starts.append((info, nbytes))
        nbytes += aligned(info.nbytes)
    if not starts:
        return []
    region = allocate(nbytes)
    return [StoredTensor(info, region, start) for info, start in starts]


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
    """A bundle in a region. Each tensor lies at the layout's offset, and the padding may hold anything."""

    layout: BundleLayout
    region: Region

    @classmethod
    def wrap(cls, bundle: Bundle) -> Self:
        return cls(bundle.layout, MemoryRegion(bundle.buffer))

    @classmethod
    def joining(cls, tensors: Iterable[StoredTensor]) -> Self:
        """Return a read-only bundle of tensors that lie in other regions. Nothing is copied."""
        by_info = {tensor.info: tensor for tensor in tensors}
        layout = BundleLayout.of(by_info)
        return cls(layout, _JoinedRegion(layout, by_info))

    def tensors(self) -> list[StoredTensor]:
        return [StoredTensor(info, self.region, self.layout.offset_of(info)) for info in self.layout]

    def section(self, section: Section) -> dict[str, StoredTensor]:
        """The tensors of a section, by name. There are none if the bundle lacks it."""
        infos = self.layout.sections.get(section, ())
        return {info.name: StoredTensor(info, self.region, self.layout.offset_of(info)) for info in infos}

    def copy(self, allocate: Allocate) -> "StoredBundle":
        region = allocate(self.layout.nbytes)
        for piece in places(self.layout.nbytes, _PIECE_BYTES):
            region.write(piece.start, self.region.read(piece.start, piece.stop - piece.start))
        return StoredBundle(self.layout, region)


class _JoinedRegion:
    """A region that shows tensors of other regions at the offsets of a layout."""

    def __init__(self, layout: BundleLayout, tensors: Mapping[TensorInfo, StoredTensor]) -> None:
        self._tensors = [tensors[info] for info in layout]
        self._starts = [layout.offset_of(info) for info in layout]

    def write(self, offset: int, data: Bytes) -> None:
        raise RuntimeError("a joined bundle is read-only")

    def read(self, offset: int, nbytes: int) -> Bytes:
        data = np.zeros(nbytes, np.uint8)
        end = offset + nbytes
        first_index = bisect.bisect_right(self._starts, offset) - 1
        for index in range(first_index, bisect.bisect_left(self._starts, end)):
            tensor = self._tensors[index]
            start = self._starts[index]
            low = max(start, offset)
            high = min(start + tensor.info.nbytes, end)
            if low < high:
                piece = tensor.region.read(tensor.offset + low - start, high - low)
                data[low - offset : high - offset] = piece
        return data
