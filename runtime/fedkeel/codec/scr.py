"""FedSCR's structured pruning (Wu et al., https://doi.org/10.1109/TPDS.2020.3046250).

In an [out, in] or [out, in, h, w] tensor, a slice's strength is the sum of its magnitudes. Slices of axis 0
whose strength, relative to the strongest, is at most `threshold` are dropped. Then the same is done
for axis 1 of what is left.

The payload is a bit per slice for each axis, and then the values that are left, in the tensor's own type.
"""

import math
from dataclasses import dataclass

import numpy as np

from fedkeel.codec.pipeline import Payload, peak_exponent, working_dtype
from fedkeel.tensors.dtypes import Array
from fedkeel.tensors.layout import TensorInfo


@dataclass(frozen=True)
class SCR:
    """The pipeline that drops a tensor's weak rows and columns."""

    threshold: float = 0
    name = "SCR"

    def takes(self, info: TensorInfo) -> bool:
        return len(info.shape) in (2, 4)

    def max_payload_bytes(self, info: TensorInfo) -> int:
        return sum(_mask_bytes(length) for length in info.shape[:2]) + info.nbytes

    def encode(self, info: TensorInfo, values: Array, seed: bytes) -> bytes:
        cells = values.reshape(*info.shape[:2], -1)
        magnitudes = np.ldexp(np.abs(cells), -peak_exponent(values))
        rows = self._strong(magnitudes.sum(axis=(1, 2), dtype=np.float64))
        columns = self._strong(magnitudes[rows].sum(axis=(0, 2), dtype=np.float64))
        kept = cells[np.ix_(rows, columns)].astype(info.dtype)
        fields = (np.packbits(rows), np.packbits(columns), kept)
        return b"".join(field.tobytes() for field in fields)

    def decode(self, info: TensorInfo, payload: Payload) -> Array:
        rows = _take_mask(payload, info.shape[0])
        columns = _take_mask(payload, info.shape[1])
        shape = int(rows.sum()), int(columns.sum()), math.prod(info.shape[2:])
        kept = payload.take_last(info.dtype, math.prod(shape))
        cells = np.zeros((len(rows), len(columns), shape[2]), working_dtype(info))
        cells[np.ix_(rows, columns)] = kept.reshape(shape)
        return cells.reshape(-1)

    def _strong(self, strengths: Array) -> Array:
        """Return the mask of the slices that are kept."""
        strongest = strengths.max() or 1
        strong: Array = strengths / strongest > self.threshold
        return strong


def _mask_bytes(length: int) -> int:
    return (length + 7) // 8


def _take_mask(payload: Payload, length: int) -> Array:
    packed = payload.take(np.uint8, _mask_bytes(length))
    return np.unpackbits(packed, count=length).view(np.bool_)
