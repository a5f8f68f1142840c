"""DP-FedAvg (McMahan et al., https://arxiv.org/abs/1710.06963), with a fixed denominator:

    x + (sum of clip(x_i - x) + noise) / (q * N)

Weights are ignored, because a site's own could make it count for more than the noise covers.
"""

from collections.abc import Mapping

import numpy as np

from fedkeel.privacy.clipping import add_change, clipping_factor
from fedkeel.privacy.entropy import add_noise
from fedkeel.spec.privacy import Privacy
from fedkeel.tensors.dtypes import Array, Model
from fedkeel.tensors.stored import StoredTensor


class PrivateMean:
    """One round's. `model` has the trained tensors alone."""

    def __init__(self, privacy: Privacy, model: Model) -> None:
        self._privacy = privacy
        self._model = model
        self._sums = {name: np.zeros(tensor.size) for name, tensor in model.items()}

    def add(self, update: Mapping[str, StoredTensor]) -> None:
        pairs = {name: (update[name], received) for name, received in self._model.items()}
        factor = clipping_factor(pairs.values(), self._privacy.clip_norm)
        for name, pair in pairs.items():
            add_change(self._sums[name], *pair, factor)

    def take(self, name: str, expected_updates: float) -> Array:
        total, received = self._sums.pop(name), self._model[name]
        add_noise(total, self._privacy.deviation)
        total /= expected_updates
        total += received.reshape(-1).astype(np.float64)
        return total.reshape(received.shape)
