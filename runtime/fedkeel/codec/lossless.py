"""Decodes a tensor that travels as it is: little-endian, in C order, in its own type."""

import numpy as np

from fedkeel.codec.pipeline import Decoder
from fedkeel.tensors.dtypes import TensorError
from fedkeel.tensors.layout import TensorInfo

NAME = "Lossless"


def decoder(info: TensorInfo, payload_bytes: int) -> Decoder:
    if payload_bytes != info.nbytes:
        raise TensorError(f"tensor {info.name!r} takes {info.nbytes} bytes, not {payload_bytes}")
    if info.dtype == np.bool_:
        # A peer may send a byte above 1. Merely viewed as a bool, it could count as more than 1 later.
        return lambda piece: piece != 0
    return lambda piece: piece.view(info.dtype)
