"""The elements as they are: little-endian, in C order, in their own type."""

import numpy as np

from fedkeel.codec.pipeline import Decoder
from fedkeel.tensors.dtypes import TensorError
from fedkeel.tensors.layout import TensorInfo

NAME = "Lossless"


def decoder(info: TensorInfo, payload_bytes: int) -> Decoder:
    if payload_bytes != info.nbytes:
        raise TensorError(f"tensor {info.name!r} takes {info.nbytes} bytes, not {payload_bytes}")
    if info.dtype == np.bool_:
        # A byte other than 0 and 1 would otherwise count as more than true.
        return lambda piece: piece != 0
    return lambda piece: piece.view(info.dtype)
