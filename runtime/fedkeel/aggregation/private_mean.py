"""DP-FedAvg (McMahan et al., https://arxiv.org/abs/1710.06963), with a fixed denominator:

    x + (sum of clip(x_i - x) + noise) / (q * N)

Weights are ignored, because a site's own weight could make it count for more than the noise covers.
"""

import numpy as np

from fedkeel.aggregation.reducer import Context, Contribution, Reduced
from fedkeel.privacy.clipping import add_change, clipping_factor
from fedkeel.privacy.entropy import add_noise
from fedkeel.tensors.dtypes import Array
from fedkeel.tensors.layout import TensorInfo


class PrivateMean:
    """Adds up clipped changes, and then noise. It has a result even if no site was sampled."""

    def __init__(self, context: Context) -> None:
        if context.spec.privacy is None:
            raise RuntimeError("PrivateMean needs spec.privacy")
        self._privacy = context.spec.privacy
        self._expected_count = context.reduction.expected_count
        self._model = {info: context.model[info] for info in context.combined}
        self._sums = {info: np.zeros(info.size) for info in context.combined}

    def add(self, contribution: Contribution) -> None:
        pairs = {info: (contribution.tensors[info], before) for info, before in self._model.items()}
        factor = clipping_factor(pairs.values(), self._privacy.clip_norm)
        for info, (trained, before) in pairs.items():
            add_change(self._sums[info], trained, before, factor)

    def finish(self) -> Reduced:
        return Reduced(list(self._model), self._write)

    def _write(self, info: TensorInfo, into: Array) -> None:
        total = self._sums.pop(info)
        add_noise(total, self._privacy.deviation)
        total /= self._expected_count
        total += self._model[info].reshape(-1).astype(np.float64)
        into[...] = total
