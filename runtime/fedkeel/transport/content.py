"""The data of a transfer as one run of bytes, which can be read from any offset."""

import bisect
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Self

import numpy as np
import xxhash

from fedkeel.tensors.dtypes import Bytes
from fedkeel.tensors.layout import ALIGNMENT, aligned
from fedkeel.tensors.stored import MemoryRegion, Region, StoredBundle

Hasher = xxhash.xxh3_128
"""The digest of a transfer. It guards against accidents, because TLS already guards against tampering.

It is several times quicker than CRC-32, which would slow a fast link down.
"""
_PADDING = memoryview(bytes(ALIGNMENT))
_HASHED_AT_ONCE = 2**20


@dataclass(frozen=True, slots=True)
class _Payload:
    """Where one payload lies, and how wide its elements are."""

    region: Region
    offset: int
    nbytes: int
    width: int


class Content:
    """Some payloads one after another, each padded with zeros to the alignment. Any thread may read it."""

    def __init__(self, payloads: Iterable[_Payload] = ()) -> None:
        self._payloads = [payload for payload in payloads if payload.nbytes]
        self._starts: list[int] = []
        self.nbytes = 0
        for payload in self._payloads:
            self._starts.append(self.nbytes)
            self.nbytes += aligned(payload.nbytes)
        self._hasher = Hasher()
        self._hashed_bytes = 0
        self._hasher_lock = threading.Lock()

    @classmethod
    def of(cls, payloads: Iterable[Bytes]) -> Self:
        return cls(_Payload(MemoryRegion(payload), 0, len(payload), 1) for payload in payloads)

    @classmethod
    def of_bundle(cls, bundle: StoredBundle) -> Self:
        """A bundle's tensors without loss. Each has the same offset here as in the bundle's region."""
        return cls(
            _Payload(tensor.region, tensor.offset, tensor.info.nbytes, tensor.info.dtype.itemsize)
            for tensor in StoredBundle(bundle.layout.fused, bundle.region).tensors()
        )

    def pieces(self, offset: int, nbytes: int) -> list[memoryview]:
        """Return these bytes as views, as far as the content goes. Both numbers must be aligned."""
        end = min(offset + nbytes, self.nbytes)
        pieces = []
        index = self._index_at(offset)
        while offset < end:
            payload = self._payloads[index]
            skipped = offset - self._starts[index]
            size = min(payload.nbytes - skipped, end - offset)
            pieces.append(payload.region.read(payload.offset + skipped, size).data)
            if size % ALIGNMENT:
                pieces.append(_PADDING[size % ALIGNMENT :])
            offset += aligned(size)
            index += 1
        return pieces

    def read(self, offset: int, nbytes: int) -> Bytes:
        return joined(self.pieces(offset, nbytes))

    def payloads(self) -> Iterator[Bytes]:
        """Yield each payload whole, without its padding."""
        for payload in self._payloads:
            yield payload.region.read(payload.offset, payload.nbytes)

    def width_at(self, offset: int) -> int:
        """The size in bytes of the elements at this offset."""
        return self._payloads[self._index_at(offset)].width

    def note_read(self, offset: int, pieces: Iterable[memoryview]) -> None:
        """Add bytes that have just been read to the digest, so that it needs no pass of its own."""
        with self._hasher_lock:
            for piece in pieces:
                known = self._hashed_bytes - offset
                if 0 <= known < len(piece):
                    self._hasher.update(piece[known:])
                    self._hashed_bytes = offset + len(piece)
                offset += len(piece)

    @property
    def is_hashed(self) -> bool:
        return self._hashed_bytes == self.nbytes

    def digest(self) -> bytes:
        """Return the digest of the whole. This first reads whatever `note_read` has not been given."""
        while not self.is_hashed:
            offset = self._hashed_bytes
            self.note_read(offset, self.pieces(offset, _HASHED_AT_ONCE))
        return self._hasher.digest()

    def _index_at(self, offset: int) -> int:
        return bisect.bisect_right(self._starts, offset) - 1


def joined(pieces: list[memoryview]) -> Bytes:
    """Return the pieces as one array. A single piece is not copied."""
    return np.frombuffer(pieces[0] if len(pieces) == 1 else b"".join(pieces), np.uint8)
