"""Packs bytes without loss, as their difference from the bytes that the receiver already holds.

Training changes the low bits of most weights, and leaves the high bits alone. So the steps are:

1. Read both sides as unsigned integers of the elements' width, and subtract them.
2. Zigzag the differences, so that small negative ones have zeros in their high bytes too.
3. Put all first bytes together, then all second bytes, and so on.
4. Compress those planes as one zstd frame.

Every step can be undone for any bytes and any width, so a wrong width costs only some compression.
"""

import numpy as np
import zstandard

from fedkeel.codec.pipeline import Damaged
from fedkeel.tensors.dtypes import Bytes

WIDTHS = (1, 2, 4, 8)
_LEVEL = 1


def pack(new: Bytes, base: Bytes, width: int) -> bytes:
    difference = new.view(f"<i{width}") - base.view(f"<i{width}")
    signs = difference >> (8 * width - 1)
    difference <<= 1
    difference ^= signs
    stream = zstandard.ZstdCompressor(level=_LEVEL).compressobj(size=len(new))
    parts = []
    for plane in difference.view(np.uint8).reshape(-1, width).T:
        parts.append(stream.compress(np.ascontiguousarray(plane).data))
        # Each plane has statistics of its own, so it must not share a block with the next.
        parts.append(stream.flush(zstandard.COMPRESSOBJ_FLUSH_BLOCK))
    parts.append(stream.flush())
    return b"".join(parts)


def unpack(packed: Bytes, base: Bytes, width: int) -> Bytes:
    """Return as many bytes as `base` has, or raise Damaged. No frame can make this allocate more."""
    if width not in WIDTHS:
        raise Damaged(f"its elements are {width} bytes wide")
    try:
        # The library allocates what the frame announces, and fails if the frame holds anything else.
        announced = zstandard.frame_content_size(packed.data)
        if announced != len(base):
            raise Damaged(f"it unfolds to {announced} bytes, and should to {len(base)}")
        content = zstandard.ZstdDecompressor().decompress(packed.data, allow_extra_data=False)
    except zstandard.ZstdError as error:
        raise Damaged(str(error)) from None
    elements = np.empty((len(base) // width, width), np.uint8)
    for place, plane in enumerate(np.frombuffer(content, np.uint8).reshape(width, -1)):
        elements[:, place] = plane
    values = elements.reshape(-1).view(f"<u{width}")
    signs = np.negative(values & 1)
    values >>= 1
    values ^= signs
    values += base.view(values.dtype)
    return elements.reshape(-1)
