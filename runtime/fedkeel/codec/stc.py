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
    """Return how many values are kept: size - round((1 - keep) * size), and at least 1.

    Halves round to even. The arithmetic is exact in decimals, because 1 - 0.9 is not 0.1 in floats.
    """
    dropped_share = 1 - Fraction(f"{keep:.12f}")
    return max(1, size - round(dropped_share * size))


def largest(values: Array, keep: float) -> Array:
    """Return the indices of the values with the largest magnitudes. In a tie, the earlier value is kept."""
    magnitudes = np.abs(values)
    count = kept_count(len(values), keep)
    least = np.partition(magnitudes, -count)[-count]
    above = np.flatnonzero(magnitudes > least)
    tied = np.flatnonzero(magnitudes == least)
    return np.concatenate([above, tied[: count - len(above)]])


@dataclass(frozen=True)
class STC:
    """The pipeline that keeps the share `keep` of the values, and sends their signs and one magnitude."""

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
        scaled_mean = np.ldexp(np.abs(kept), -exponent).mean(dtype=np.float64)
        mean = np.ldexp(scaled_mean, exponent)
        levels = np.array([0, mean, -mean], values.dtype)
        indices = np.zeros(len(values), np.uint8)
        indices[places[kept > 0]] = 1
        indices[places[kept < 0]] = 2
        return codebook.write(levels, indices)

    def decode(self, info: TensorInfo, payload: Payload) -> Array:
        return codebook.read(info, payload, 3)
