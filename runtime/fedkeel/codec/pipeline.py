"""What every lossy pipeline provides, and the reader of their payloads.

A decoder must give the same bits on every machine, because sites rebuild the aggregator's model with
it. So decoders use only operations that IEEE 754 defines exactly: no BLAS, no sums, no numpy generator.
"""

from collections.abc import Callable
from typing import Protocol

import numpy as np
from numpy.typing import DTypeLike

from fedkeel.tensors.dtypes import Array, Bytes, DType
from fedkeel.tensors.layout import TensorInfo

SEED_BYTES = 8

Decoder = Callable[[Bytes], Array]
"""Takes a payload's next piece and returns the next flattened elements, which may be none yet.

Every piece but the last is a multiple of the layout's alignment long.
"""


class Damaged(ValueError):
    """A payload is truncated, or does not fit its tensor."""


class Payload:
    """Hands out a payload's fields in order, as views."""

    def __init__(self, content: Bytes) -> None:
        self._rest = content

    def take(self, dtype: DTypeLike, count: int) -> Array:
        nbytes = count * np.dtype(dtype).itemsize
        if nbytes > len(self._rest):
            raise Damaged("it is truncated")
        field = self._rest[:nbytes]
        self._rest = self._rest[nbytes:]
        return field.view(dtype)

    def take_last(self, dtype: DTypeLike, count: int | None = None) -> Array:
        """Take the field that has to end the payload. Without `count`, it is all the bytes that are left."""
        if count is None:
            count = len(self._rest)
        field = self.take(dtype, count)
        if len(self._rest):
            raise Damaged(f"it has {len(self._rest)} bytes too many")
        return field


class Pipeline(Protocol):
    """A lossy way to encode one tensor. The values are flat, finite, and of the tensor's `working_dtype`."""

    @property
    def name(self) -> str:
        """The name in manifests and on the wire."""

    def takes(self, info: TensorInfo) -> bool:
        """Return False for a tensor that this pipeline would leave as it is. That one travels losslessly."""

    def max_payload_bytes(self, info: TensorInfo) -> int: ...

    def encode(self, info: TensorInfo, values: Array, seed: bytes) -> bytes: ...

    def decode(self, info: TensorInfo, payload: Payload) -> Array:
        """Return the values, or raise Damaged before allocating anything of the tensor's size."""


def working_dtype(info: TensorInfo) -> DType:
    """Return the type in which a tensor's deltas and residuals are computed.

    For narrower floats it is float32, because most of their changes would otherwise round to nothing.
    """
    return np.dtype(np.float64 if info.dtype_name == "float64" else np.float32)


def peak_exponent(values: Array) -> int:
    """Return the power of 2 that brings the values between -1 and 1. Dividing by a power of 2 is exact."""
    peak = max(values.max(), -values.min())
    _, exponent = np.frexp(peak)
    return int(exponent)
