"""Writes and reads the payload that KC, STC and SKC share.

It holds the number of levels less one (a byte), then the levels, then each value's index among them.
"""

import numpy as np

from fedkeel.codec import symbols
from fedkeel.codec.pipeline import Damaged, Payload, working_dtype
from fedkeel.tensors.dtypes import Array, Bytes
from fedkeel.tensors.layout import TensorInfo


def max_bytes(info: TensorInfo, max_levels: int) -> int:
    return 1 + max_levels * working_dtype(info).itemsize + symbols.max_bytes(info.size)


def write(levels: Array, indices: Bytes) -> bytes:
    return bytes([len(levels) - 1]) + levels.tobytes() + symbols.pack(indices, len(levels))


def read(info: TensorInfo, payload: Payload, max_levels: int) -> Array:
    count = int(payload.take(np.uint8, 1)[0]) + 1
    if count > max_levels:
        raise Damaged(f"it has {count} levels, and the codec allows {max_levels}")
    levels = payload.take(working_dtype(info), count)
    return symbols.unpack(payload.take_last(np.uint8), levels, info.size)
