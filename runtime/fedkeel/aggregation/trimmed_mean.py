"""The coordinate-wise trimmed mean and median (Yin et al., https://arxiv.org/abs/1803.01498).

Weights are ignored.
"""

import math
from fractions import Fraction

import numpy as np

from fedkeel.aggregation.reducer import Context, Contribution, Reduced, Sink
from fedkeel.aggregation.stacks import stacks
from fedkeel.aggregation.weighted_mean import round_within
from fedkeel.tensors.dtypes import is_float
from fedkeel.tensors.layout import TensorInfo


class TrimmedMean:
    """Drops floor(trimFraction * n) values from each end, but always keeps the middle one or two."""

    def __init__(self, context: Context) -> None:
        self._infos = context.combined
        # Use an exact fraction, because with floats 0.29 * 100 falls just short of 29.
        self._fraction = Fraction(str(context.spec.aggregation.trim_fraction or 0))
        self._updates: list[Contribution] = []

    def add(self, contribution: Contribution) -> None:
        self._updates.append(contribution)

    def finish(self) -> Reduced:
        return Reduced(self._infos, self._write)

    def _write(self, info: TensorInfo, into: Sink) -> None:
        count = len(self._updates)
        dropped = min(math.floor(self._fraction * count), (count - 1) // 2)
        for place, stack in stacks(info, self._updates):
            values = stack.astype(np.float64) if is_float(info.dtype) else stack
            kept = np.sort(values, axis=0)[dropped : count - dropped]
            mean = kept.mean(axis=0, dtype=np.float64)
            into[place] = mean if is_float(info.dtype) else round_within(mean, kept[0], kept[-1])


class Median(TrimmedMean):
    """The trimmed mean that keeps only the middle."""

    def __init__(self, context: Context) -> None:
        super().__init__(context)
        self._fraction = Fraction(1, 2)
