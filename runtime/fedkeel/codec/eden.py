"""EDEN (Vargaftik et al., https://arxiv.org/abs/2108.08842): an unbiased quantizer.

The values are cut into slices whose lengths d are powers of two. Each is rotated at random to y, which makes
its elements close to normal. y * sqrt(d) / |y| is rounded to the Lloyd-Max levels c of N(0, 1), and the
receiver unrotates S * c, with S = |y|^2 / <c, y>.

The payload is `bits` (a byte), the seed, S of each slice (float64), and the indices.
"""

import hashlib
import math
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist

import numpy as np

from fedkeel.codec import symbols
from fedkeel.codec.pipeline import SEED_BYTES, Damaged, Payload, peak_exponent, working_dtype
from fedkeel.tensors.dtypes import Array
from fedkeel.tensors.layout import TensorInfo

_MAX_RAW_SIZE = 100
"""A tensor with no more values than this travels losslessly."""
_MAX_SLICE = 2**20
"""The longest slice. It bounds the memory that temporary arrays take."""
_MIN_SLICE = 64
"""The shortest slice. A shorter one has too few possible rotations for the rounding to be unbiased."""
_NEWTON_STEPS = 8


@dataclass(frozen=True)
class EDEN:
    """The pipeline that rotates the values at random, and rounds each to `bits` bits."""

    bits: int = 8
    name = "EDEN"

    def takes(self, info: TensorInfo) -> bool:
        return info.size > _MAX_RAW_SIZE

    def max_payload_bytes(self, info: TensorInfo) -> int:
        slices = _slices(info.size)
        return 1 + SEED_BYTES + 8 * len(slices) + symbols.max_bytes(slices[-1].stop)

    def encode(self, info: TensorInfo, values: Array, seed: bytes) -> bytes:
        slices = _slices(len(values))
        levels = normal_levels(self.bits)
        scales = np.zeros(len(slices))
        indices = np.zeros(slices[-1].stop, np.uint8)
        for number, place in enumerate(slices):
            part = values[place]
            y = np.zeros(place.stop - place.start, np.float32)
            exponent = peak_exponent(part)
            y[: len(part)] = np.ldexp(part, -exponent)
            for signs in _signs(seed, number, len(y)):
                y = _hadamard(y * signs)
            energy = np.square(y).sum(dtype=np.float64)
            if energy:
                indices[place] = symbols.nearest(levels, y * math.sqrt(len(y) / energy))
                overlap = (levels[indices[place]] * y).sum(dtype=np.float64)
                scales[number] = np.ldexp(energy / overlap, exponent)
        return bytes([self.bits]) + seed + scales.tobytes() + symbols.pack(indices, len(levels))

    def decode(self, info: TensorInfo, payload: Payload) -> Array:
        slices = _slices(info.size)
        bits = payload.take(np.uint8, 1)[0]
        if bits != self.bits:
            raise Damaged(f"it has {bits} bits per value, and the codec has {self.bits}")
        seed = payload.take(np.uint8, SEED_BYTES).tobytes()
        scales = payload.take(np.float64, len(slices))
        rounded = symbols.unpack(payload.take_last(np.uint8), normal_levels(self.bits), slices[-1].stop)
        values = np.empty(len(rounded), working_dtype(info))
        for number, place in enumerate(slices):
            y = rounded[place]
            for signs in _signs(seed, number, len(y))[::-1]:
                y = _hadamard(y) * signs
            values[place] = y.astype(np.float64) * scales[number]
        return values[: info.size]


@cache
def normal_levels(bits: int) -> Array:
    """Return the 2**bits Lloyd-Max levels of N(0, 1).

    Each level is the mean of the values that are nearest to it. Newton's method finds the positive half. The
    levels are rounded to a grid, so that the last digits of a platform's erf do not reach the wire format.
    """
    normal = NormalDist()
    count = 2 ** (bits - 1)
    levels = np.array([math.sqrt(3) * normal.inv_cdf(0.5 + (i + 0.5) / (2 * count)) for i in range(count)])
    for _ in range(_NEWTON_STEPS):
        borders = np.array([0, *(levels[:-1] + levels[1:]) / 2, 40])
        density = np.array([normal.pdf(x) for x in borders])
        mass = -np.diff([math.erfc(x / math.sqrt(2)) / 2 for x in borders])
        means = -np.diff(density) / mass
        # These are the derivatives of each mean by its lower and its upper border. The border at 0 is fixed.
        lower = density[:-1] * (means - borders[:-1]) / mass
        lower[0] = 0
        upper = density[1:] * (borders[1:] - means) / mass
        slope = (np.diag(lower + upper) + np.diag(lower[1:], -1) + np.diag(upper[:-1], 1)) / 2
        levels = levels + np.linalg.solve(np.eye(count) - slope, means - levels)
    grid: Array = np.rint(np.concatenate([-levels[::-1], levels]) * 2**16) / 2**16
    return grid.astype(np.float32)


def _slices(size: int) -> list[slice]:
    """Cut `size` values into slices whose lengths are powers of two.

    The last slice may reach past the end. That padding is at most a tenth of `size`, unless it takes more to
    make a slice of the shortest length.
    """
    slices = []
    start = 0
    while start < size:
        next_power_of_two = 1 << (size - start - 1).bit_length()
        length = min(_MAX_SLICE, next_power_of_two)
        padding = start + length - size
        if 10 * padding > size:
            length //= 2
        length = max(length, _MIN_SLICE)
        slices.append(slice(start, start + length))
        start += length
    return slices


def _signs(seed: bytes, number: int, length: int) -> Array:
    """Return two rows of random 1 and -1, one for each rotation of the slice with this number."""
    nbytes = math.ceil(2 * length / 8)
    stream = hashlib.shake_128(seed + number.to_bytes(4, "little")).digest(nbytes)
    bits = np.unpackbits(np.frombuffer(stream, np.uint8), count=2 * length)
    return (1 - 2 * bits.view(np.int8)).reshape(2, length)


def _hadamard(values: Array) -> Array:
    """Return the orthonormal Hadamard transform, which is its own inverse. This overwrites `values`."""
    spare = np.empty_like(values)
    half = len(values) // 2
    # Every pass pairs neighbours, which keeps numpy's inner loops long.
    for _ in range(half.bit_length()):
        np.add(values[0::2], values[1::2], out=spare[:half])
        np.subtract(values[0::2], values[1::2], out=spare[half:])
        values, spare = spare, values
    values *= np.float32(1 / math.sqrt(len(values)))
    return values
