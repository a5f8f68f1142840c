"""A tree as the sites need it, and how a forest travels.

Every question holds the whole forest, so a site keeps nothing on disk and may restart at any moment. To keep
that small, each tree is compressed once, and a forest is its trees' bytes one after another.
"""

import struct
import zlib
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from fedkeel.tensors.dtypes import Array

LEAF = -1
"""The feature of a node that has no children."""

_HEAD = struct.Struct("<III")
"""A packed tree's number of nodes, its number of slots, and the length of the rest."""


@dataclass(frozen=True)
class Tree:
    """Nodes in the order in which they were made, level by level. The root is node 0."""

    features: Array
    """By node, the place of the feature that it splits on, as int16."""
    goes_left: Array
    """By node and slot, whether a row goes to the left child."""
    values: Array
    """By node, what a leaf adds to the prediction, as float32."""

    def left_children(self) -> Array:
        """Return each inner node's left child. The right child is the next node."""
        children: Array = 2 * np.cumsum(self.features != LEAF) - 1
        return children

    def has_grown_from(self, other: "Tree") -> bool:
        """Whether this is `other` with further splits, or with none."""
        inner = np.flatnonzero(other.features != LEAF)
        known = slice(inner[-1] + 1 if len(inner) else 0)
        same_features = np.array_equal(self.features[known], other.features[known])
        return same_features and np.array_equal(self.goes_left[known], other.goes_left[known])

    def pack(self) -> bytes:
        parts = (self.features.astype("<i2"), self.values.astype("<f4"), np.packbits(self.goes_left))
        body = zlib.compress(b"".join(part.tobytes() for part in parts))
        return _HEAD.pack(*self.goes_left.shape, len(body)) + body


def unpack_trees(forest: bytes) -> Iterator[Tree]:
    offset = 0
    while offset < len(forest):
        nodes, slots, length = _HEAD.unpack_from(forest, offset)
        offset += _HEAD.size + length
        body = bytearray(zlib.decompress(forest[offset - length : offset]))
        bits = np.unpackbits(np.frombuffer(body, np.uint8, offset=6 * nodes), count=nodes * slots)
        yield Tree(
            features=np.frombuffer(body, "<i2", nodes),
            goes_left=bits.view(bool).reshape(nodes, slots),
            values=np.frombuffer(body, "<f4", nodes, offset=2 * nodes),
        )
