"""The smoothed Weiszfeld algorithm (Pillutla et al., https://arxiv.org/abs/1912.13445).

It repeats z = sum(b_i * x_i) / sum(b_i) with b_i = w_i / max(1e-6, |x_i - z|), over whole models. It starts
from the coordinate-wise median. The paper starts from the mean, which one hostile site can put anywhere.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from fedkeel.aggregation.reducer import Context, Contribution, Reduced
from fedkeel.aggregation.stacks import points, squared_lengths
from fedkeel.aggregation.weighted_mean import mean_of
from fedkeel.tensors.layout import TensorInfo

_SMOOTHING = 1e-6
_TOLERANCE = 1e-5
_MAX_ITERATIONS = 200


class GeometricMedian:
    """Keeps every update, and gives their mean under the weights that the algorithm finds."""

    def __init__(self, context: Context) -> None:
        self._infos = context.combined
        self._updates: list[Contribution] = []

    def add(self, contribution: Contribution) -> None:
        self._updates.append(contribution)

    def finish(self) -> Reduced:
        reweighted = []
        for update, share in zip(self._updates, _shares(self._infos, self._updates), strict=True):
            if share > 0:
                reweighted.append(replace(update, weight=share))
        return mean_of(self._infos, reweighted)


def _shares(infos: Sequence[TensorInfo], updates: Sequence[Contribution]) -> list[float]:
    """Return each update's share in the median. Each iteration reads the updates anew."""
    weights = np.array([update.weight for update in updates], np.float64)
    weights /= weights.max()
    current = np.zeros(len(updates))
    for iteration in range(_MAX_ITERATIONS):
        squared = np.zeros(len(updates))
        for stack in points(infos, updates):
            centre = np.einsum("i,ij->j", current, stack) if iteration else np.median(stack, axis=0)
            squared += squared_lengths(stack - centre)
        pull = weights / np.clip(np.sqrt(squared), _SMOOTHING, np.finfo(np.float64).max)
        previous = current
        current = pull / pull.sum()
        if np.allclose(current, previous, rtol=_TOLERANCE, atol=0):
            break
    return [float(share) for share in current]
