"""DP-FedAvg (McMahan et al., https://arxiv.org/abs/1710.06963), with a fixed denominator:

    x + (sum of clip(x_i - x) + noise) / (q * N)

Weights are ignored, because a site's own weight could make it count for more than the noise covers.
"""

import numpy as np

from fedkeel.aggregation.reducer import Context, Contribution, Reduced, Sink
from fedkeel.aggregation.running_sums import RunningSums
from fedkeel.privacy.clipping import change_at, clipping_factor
from fedkeel.privacy.entropy import add_noise
from fedkeel.spec.privacy import Privacy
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
        self._sums = RunningSums(context.combined, context.allocate)

    def add(self, contribution: Contribution) -> None:
        trained = contribution.tensors
        pairs = [(trained[info], before) for info, before in self._model.items()]
        factor = clipping_factor(pairs, self._privacy.clip_norm)
        # A factor of 0 marks a change that may be infinite, and their product would be NaN.
        if factor:
            self._sums.add(lambda info, place: factor * change_at(place, trained[info], self._model[info]))

    def finish(self) -> Reduced:
        return Reduced(list(self._model), self._write)

    def _write(self, info: TensorInfo, into: Sink) -> None:
        # A second call draws new noise. That costs no privacy, because the first result was never stored.
        for place, before in self._model[info].blocks():
            total = self._sums.block(info, place).copy()
            into[place] = noised_mean(before, total, self._privacy, self._expected_count)


def noised_mean(before: Array, total: Array, privacy: Privacy, expected_count: float) -> Array:
    """Return one block of the next model, from the total of the clipped changes. This overwrites `total`."""
    add_noise(total, privacy.deviation)
    total /= expected_count
    total += before.astype(np.float64)
    return total
