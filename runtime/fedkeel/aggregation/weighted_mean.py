"""FedAvg (McMahan et al., https://arxiv.org/abs/1602.05629): x = sum(w_i * x_i) / sum(w_i).

Sums are made in float64. Integers and booleans get the nearest whole value, ties to even.
"""

import numpy as np

from fedkeel.tensors.dtypes import Array, is_float
from fedkeel.tensors.layout import TensorInfo
from fedkeel.tensors.stored import StoredTensor


class WeightedMean:
    def __init__(self, info: TensorInfo) -> None:
        self._info = info
        self._sum = np.zeros(info.size, np.float64)
        self._total_weight = 0.0
        # float64 cannot hold every 64-bit integer, so the mean is kept within the values that were seen.
        # A large constant, such as a hash seed, then comes back exactly.
        self._bounds: tuple[Array, Array] | None = None

    def add(self, tensor: StoredTensor, weight: float) -> None:
        with np.errstate(over="ignore", invalid="ignore"):
            for place, block in tensor.blocks():
                scaled = block.astype(np.float64)
                scaled *= weight
                self._sum[place] += scaled
        self._total_weight += weight
        if not is_float(self._info.dtype):
            values = tensor.array().reshape(-1)
            low, high = self._bounds or (values, values)
            self._bounds = np.minimum(low, values), np.maximum(high, values)

    def result(self) -> Array:
        with np.errstate(over="ignore", invalid="ignore"):
            mean = np.divide(self._sum, self._total_weight, out=self._sum)
            return (round_within(mean, *self._bounds) if self._bounds else mean).reshape(self._info.shape)


def round_within(mean: Array, low: Array, high: Array) -> Array:
    """The nearest values of the bounds' type that lie between them."""
    with np.errstate(invalid="ignore"):
        return np.where(mean >= high, high, np.clip(np.rint(mean).astype(low.dtype), low, high))
