"""Indices into a short list of levels, at close to their entropy.

As many indices as fit share a byte, as its digits in base len(levels), the first being the highest.
The bytes form a zlib stream. It is written with Huffman codes and runs alone: a search for repeats finds
none in such data, and is many times slower.
"""

import zlib

import numpy as np

from fedkeel.codec.pipeline import Damaged
from fedkeel.tensors.dtypes import Array, Bytes
from fedkeel.tensors.stored import BLOCK_ELEMENTS

_PIECE_BYTES = 2**16


def nearest(levels: Array, values: Array) -> Bytes:
    """The index of each value's nearest level. The levels are sorted."""
    halves = levels.astype(np.float64) / 2
    borders, indices = halves[:-1] + halves[1:], np.empty(len(values), np.uint8)
    for start in range(0, len(values), BLOCK_ELEMENTS):
        place = slice(start, start + BLOCK_ELEMENTS)
        indices[place] = np.searchsorted(borders, values[place])
    return indices


def max_bytes(count: int) -> int:
    # zlib's own bound for any settings is an eighth and a sixty-fourth over, and a few bytes.
    return count + count // 4 + 64


def pack(indices: Bytes, base: int) -> bytes:
    digits = _digits_per_byte(base)
    packed = indices[::digits].copy()
    for place in range(1, digits):
        column = indices[place::digits]
        packed *= base
        packed[: len(column)] += column
    deflater = zlib.compressobj(strategy=zlib.Z_RLE)
    return deflater.compress(packed.data) + deflater.flush()


def unpack(stream: Bytes, levels: Array, count: int) -> Array:
    """Return the `count` levels that the stream names."""
    base = len(levels)
    digits = _digits_per_byte(base)
    nbytes = -(-count // digits)
    try:
        _check(stream, nbytes, base**digits)
    except zlib.error:
        raise Damaged("its indices are not a valid zlib stream") from None
    packed = np.frombuffer(zlib.decompress(stream.data, bufsize=nbytes), np.uint8)
    table = levels[np.arange(base**digits)[:, None] // base ** np.arange(digits)[::-1] % base]
    values: Array = table.take(packed, axis=0).reshape(-1)[:count]
    return values


def _check(stream: Bytes, nbytes: int, ceiling: int) -> None:
    """Read the stream through, keeping nothing."""
    inflater, found = zlib.decompressobj(), 0
    for start in range(0, len(stream), _PIECE_BYTES):
        rest = stream[start : start + _PIECE_BYTES].tobytes()
        while piece := inflater.decompress(rest, _PIECE_BYTES):
            found, rest = found + len(piece), inflater.unconsumed_tail
            if found > nbytes:
                raise Damaged("it holds more values than its shape")
            if int(np.frombuffer(piece, np.uint8).max()) >= ceiling:
                raise Damaged("it names a level that it does not have")
        if inflater.unused_data:
            raise Damaged("it has bytes after its end")
    if not inflater.eof or found < nbytes:
        raise Damaged("it is truncated")


def _digits_per_byte(base: int) -> int:
    return max(digits for digits in range(1, 9) if base**digits <= 256)
