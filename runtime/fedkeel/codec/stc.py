"""Sparse ternary compression (Sattler et al., https://arxiv.org/abs/1903.02891).

The largest magnitudes become their sign times their mean magnitude, and the rest 0.
"""

from dataclasses import dataclass
from fractions import Fraction

import numpy as np

from fedkeel.codec import codebook
from fedkeel.codec.pipeline import Payload, peak_exponent
from fedkeel.tensors.dtypes import Array
from fedkeel.tensors.layout import TensorInfo


def kept_count(size: int, keep: float) -> int:
    """N - round((1 - keep)N), halves to even, and at least 1. In decimals: 1 - 0.9 is not 0.1 in floats."""
    return max(1, size - round((1 - Fraction(f"{keep:.12f}")) * size))


def largest(values: Array, keep: float) -> Array:
    """The places of the values that are kept. Of equal magnitudes, the earlier ones are."""
    magnitudes, count = np.abs(values), kept_count(len(values), keep)
    least = np.partition(magnitudes, -count)[-count]
    above = np.flatnonzero(magnitudes > least)
    return np.concatenate([above, np.flatnonzero(magnitudes == least)[: count - len(above)]])


@dataclass(frozen=True)
class STC:
    keep: float = 0.1
    name = "STC"

    def takes(self, info: TensorInfo) -> bool:
        return info.size > 1

    def max_payload_bytes(self, info: TensorInfo) -> int:
        return codebook.max_bytes(info, 3)

    def encode(self, info: TensorInfo, values: Array, seed: bytes) -> bytes:
        places = largest(values, self.keep)
        kept = values[places]
        exponent = peak_exponent(kept)
        mean = np.ldexp(np.ldexp(np.abs(kept), -exponent).mean(dtype=np.float64), exponent)
        indices = np.zeros(len(values), np.uint8)
        indices[places] = (kept > 0) + 2 * (kept < 0)
        return codebook.write(np.array([0, mean, -mean], values.dtype), indices)

    def decode(self, info: TensorInfo, payload: Payload) -> Array:
        return codebook.read(info, payload, 3)
