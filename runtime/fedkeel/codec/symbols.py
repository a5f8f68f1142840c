"""Packs indices into a short list of levels, in close to as few bits as their entropy.

As many indices as fit share a byte. They are its digits in base len(levels), and the first is the highest.
The bytes form a zlib stream that uses only Huffman codes and run lengths. zlib's search for repeats is off,
because it finds none in such data and is many times slower.
"""

import zlib

import numpy as np

from fedkeel.codec.pipeline import Damaged
from fedkeel.tensors.dtypes import Array, Bytes
from fedkeel.tensors.stored import BLOCK_ELEMENTS

_PIECE_BYTES = 2**16


def nearest(levels: Array, values: Array) -> Bytes:
    """Return the index of each value's nearest level. The levels have to be sorted."""
    halves = levels.astype(np.float64) / 2
    borders = halves[:-1] + halves[1:]
    indices = np.empty(len(values), np.uint8)
    for start in range(0, len(values), BLOCK_ELEMENTS):
        place = slice(start, start + BLOCK_ELEMENTS)
        indices[place] = np.searchsorted(borders, values[place])
    return indices


def max_bytes(count: int) -> int:
    """Return an upper bound on the packed size of `count` indices."""
    # With any settings, zlib adds at most an eighth, a sixty-fourth and a few bytes.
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
    nbytes = (count + digits - 1) // digits
    try:
        _check(stream, nbytes, base**digits)
    except zlib.error:
        raise Damaged("its indices are not a valid zlib stream") from None
    packed = np.frombuffer(zlib.decompress(stream.data, bufsize=nbytes), np.uint8)
    # Row b of the table has the levels that the digits of the byte b name.
    byte_values = np.arange(base**digits)[:, None]
    digit_weights = base ** np.arange(digits)[::-1]
    table = levels[byte_values // digit_weights % base]
    values: Array = table.take(packed, axis=0).reshape(-1)[:count]
    return values


def _check(stream: Bytes, nbytes: int, ceiling: int) -> None:
    """Raise Damaged unless the stream holds exactly `nbytes` bytes, all below `ceiling`.

    It reads a piece at a time and keeps nothing, so a bad stream cannot make it allocate much.
    """
    inflater = zlib.decompressobj()
    found = 0
    for start in range(0, len(stream), _PIECE_BYTES):
        rest = stream[start : start + _PIECE_BYTES].tobytes()
        while piece := inflater.decompress(rest, _PIECE_BYTES):
            found += len(piece)
            rest = inflater.unconsumed_tail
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
