"""A site's side of the search for the names of categories. `workflows/statistics/categories.py` explains it.

A question is about groups of names. A group is the names of one column whose hashes begin with the same bits.
It travels as three numbers: the column's place in the question, those bits, and how many they are.
"""

import hashlib
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from fedkeel.tensors.dtypes import Array, Model

HASH_BITS = 64
BITS_PER_SPLIT = 4
PIECE = np.dtype(">u2")
"""A hash is added up in pieces of this type, so that their squares have a sum in int64."""
WORD = np.dtype(">u4")
"""A name's bytes are added up in words of this type. The last one is filled with zeros."""
_PIECES = HASH_BITS // 8 // PIECE.itemsize


def hash_of(name: bytes) -> int:
    return int.from_bytes(hashlib.sha256(name).digest()[: HASH_BITS // 8])


def words_in(size: int) -> int:
    """Return how many words hold a name of this many bytes."""
    return -(-size // WORD.itemsize)


class HashedNames:
    """The names that a site may give out for one column."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_hash = {hash_of(name): name for name in map(str.encode, names)}
        self._hashes = sorted(self._by_hash)

    def __len__(self) -> int:
        return len(self._hashes)

    def beginning_with(self, prefix: int, bits: int) -> dict[int, bytes]:
        """Return the names of a group, by their hashes."""
        start = bisect_left(self._hashes, prefix << (HASH_BITS - bits))
        end = bisect_left(self._hashes, (prefix + 1) << (HASH_BITS - bits))
        return {hashed: self._by_hash[hashed] for hashed in self._hashes[start:end]}


def split(columns: Sequence[HashedNames], groups: Array) -> Model:
    """Count each group's names by the next bits of their hashes."""
    counts = np.zeros((len(groups), 2**BITS_PER_SPLIT), np.int16)
    rest_bits = [HASH_BITS - bits - BITS_PER_SPLIT for _, _, bits in groups.tolist()]
    for row, hashed, _ in _members(columns, groups):
        counts[row, (hashed >> rest_bits[row]) % 2**BITS_PER_SPLIT] += 1
    return {"names": counts}


def add_hashes(columns: Sequence[HashedNames], groups: Array) -> Model:
    """Add up each group's hashes, their squares, and the sizes of its names."""
    pieces = np.zeros((len(groups), _PIECES), np.int64)
    squares = np.zeros(len(groups), np.int64)
    sizes = np.zeros(len(groups), np.int64)
    for row, hashed, name in _members(columns, groups):
        own = np.frombuffer(hashed.to_bytes(HASH_BITS // 8), PIECE).astype(np.int64)
        pieces[row] += own
        squares[row] += own @ own
        sizes[row] += len(name)
    return {"pieces": pieces, "squares": squares, "sizes": sizes}


def spell(columns: Sequence[HashedNames], groups: Array, sizes: Array) -> Model:
    """Write the groups' names one after another, with zeros for each that the site does not have."""
    starts = np.cumsum([0, *map(words_in, sizes.tolist())]) * WORD.itemsize
    text = np.zeros(starts[-1], np.uint8)
    for row, _, name in _members(columns, groups):
        if len(name) == sizes[row]:
            text[starts[row] : starts[row] + len(name)] = np.frombuffer(name, np.uint8)
    return {"words": text.view(WORD).astype(np.uint32)}


def _members(columns: Sequence[HashedNames], groups: Array) -> Iterator[tuple[int, int, bytes]]:
    """Yield the group's row, the hash and the bytes of each name that is in a group."""
    for row, (place, prefix, bits) in enumerate(groups.tolist()):
        for hashed, name in columns[place].beginning_with(prefix, bits).items():
            yield row, hashed, name
