"""The smoothed Weiszfeld algorithm (Pillutla et al., https://arxiv.org/abs/1912.13445).

Repeats z = sum(b_i * x_i) / sum(b_i) with b_i = w_i / max(1e-6, |x_i - z|), over whole models. It starts
from the coordinate-wise median: the paper's start, the mean, is wherever one hostile site puts it.
"""

from collections.abc import Sequence

import numpy as np

from fedkeel.aggregation.stacks import Models, points, squared_lengths

_SMOOTHING = 1e-6
_TOLERANCE = 1e-5
_MAX_ITERATIONS = 200


def shares(models: Models, weights: Sequence[float]) -> list[float]:
    """Return each update's share in the median. Each iteration reads the updates anew."""
    original = np.array(weights, np.float64) / max(weights)
    current = np.zeros(len(weights))
    for iteration in range(_MAX_ITERATIONS):
        squared = np.zeros(len(weights))
        for stack in points(models):
            centre = np.einsum("i,ij->j", current, stack) if iteration else np.median(stack, axis=0)
            squared += squared_lengths(stack - centre)
        pull = original / np.clip(np.sqrt(squared), _SMOOTHING, np.finfo(np.float64).max)
        previous, current = current, pull / pull.sum()
        if np.allclose(current, previous, rtol=_TOLERANCE, atol=0):
            break
    return [float(share) for share in current]
