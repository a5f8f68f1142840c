"""Half precision. The payload is an int16 exponent, and the values divided by 2 to that power.

The scaling is exact. Without it a large change would overflow, and most of a small one would round to 0.
"""

from dataclasses import dataclass

import numpy as np

from fedkeel.codec.pipeline import Payload, peak_exponent, working_dtype
from fedkeel.tensors.dtypes import Array
from fedkeel.tensors.layout import TensorInfo

_TOP_EXPONENT = 15
"""The values are scaled to just below 2 to this power, near the top of float16's range."""


@dataclass(frozen=True)
class Float16:
    """The pipeline that sends scaled values in half precision."""

    name = "Float16"

    def takes(self, info: TensorInfo) -> bool:
        return info.dtype.itemsize > 2

    def max_payload_bytes(self, info: TensorInfo) -> int:
        return 2 + 2 * info.size

    def encode(self, info: TensorInfo, values: Array, seed: bytes) -> bytes:
        exponent = peak_exponent(values) - _TOP_EXPONENT
        halves: Array = np.ldexp(values, -exponent).astype(np.float16)
        return np.int16(exponent).tobytes() + halves.tobytes()

    def decode(self, info: TensorInfo, payload: Payload) -> Array:
        exponent = int(payload.take(np.int16, 1)[0])
        values = payload.take_last(np.float16, info.size).astype(working_dtype(info))
        np.ldexp(values, exponent, out=values)
        return values
