"""The coordinate-wise trimmed mean and median (Yin et al., https://arxiv.org/abs/1803.01498).

Weights are ignored.
"""

import math
from fractions import Fraction

import numpy as np

from fedkeel.aggregation.stacks import stacks
from fedkeel.aggregation.weighted_mean import round_within
from fedkeel.tensors.dtypes import Array, is_float
from fedkeel.tensors.layout import TensorInfo
from fedkeel.tensors.stored import StoredTensor


class TrimmedMean:
    """Drops floor(fraction * n) values from each end, but keeps the middle one or two: 0.5 is the median."""

    def __init__(self, info: TensorInfo, fraction: float) -> None:
        self._info = info
        # In binary, 0.29 * 100 falls just short of 29.
        self._fraction = Fraction(str(fraction))
        self._copies: list[StoredTensor] = []

    def add(self, tensor: StoredTensor, weight: float) -> None:
        self._copies.append(tensor)

    def absorb(self) -> None:
        pass

    def write(self, result: Array) -> None:
        count, floating = len(self._copies), is_float(self._info.dtype)
        dropped = min(math.floor(self._fraction * count), (count - 1) // 2)
        for place, stack in stacks(self._copies):
            kept = np.sort(stack.astype(np.float64) if floating else stack, axis=0)[dropped : count - dropped]
            mean = kept.mean(axis=0, dtype=np.float64)
            result[place] = mean if floating else round_within(mean, kept[0], kept[-1])
