"""Computes the epsilon that rounds of the sampled Gaussian mechanism have spent.

It uses Rényi DP (Mironov et al., https://arxiv.org/abs/1908.10530). R(a) is one round's divergence of order
a, for the sampling rate q and the noise multiplier sigma:

R(a) = ln sum_j binom(a, j) * q^j * (1 - q)^(a - j) * exp(j * (j - 1) / (2 * sigma^2)) / (a - 1)
epsilon = min over a = 2 ... 256 of  sum over rounds of R(a)  +  ln(1 - 1/a)  -  ln(delta * a) / (a - 1)
"""

import math
from collections.abc import Sequence
from functools import lru_cache

from fedkeel.spec.privacy import Privacy

_ORDERS = range(2, 257)

Spending = Sequence[tuple[float, float]]
"""Sampling rates, each with the number of rounds that had it."""


def with_rounds(spent: Sequence[tuple[float, int]], rate: float, count: int = 1) -> list[tuple[float, int]]:
    """Return the spending after `count` more rounds at this sampling rate."""
    counts = dict(spent)
    counts[rate] = counts.get(rate, 0) + count
    return list(counts.items())


def epsilon(privacy: Privacy, spent: Spending) -> float:
    return gaussian_epsilon(privacy.noise_multiplier, spent, privacy.delta)


def gaussian_epsilon(noise_multiplier: float, spent: Spending, delta: float) -> float:
    curves = [(_divergences(rate, noise_multiplier), count) for rate, count in spent if count]
    if not curves:
        return 0.0
    bounds = (
        sum(count * curve[place] for curve, count in curves)
        + math.log1p(-1 / order)
        - math.log(delta * order) / (order - 1)
        for place, order in enumerate(_ORDERS)
    )
    return max(0.0, min(bounds))


def can_afford(privacy: Privacy, spent: Spending) -> bool:
    return privacy.max_epsilon is None or epsilon(privacy, spent) <= privacy.max_epsilon


@lru_cache(64)
def _divergences(rate: float, sigma: float) -> tuple[float, ...]:
    """Return R(a) for each order. The terms are handled as logarithms, because they would overflow."""
    if rate == 1:
        return tuple(order / (2 * sigma**2) for order in _ORDERS)
    log_factorials = [math.lgamma(n + 1) for n in range(_ORDERS.stop)]
    divergences = []
    for order in _ORDERS:
        logs = [
            log_factorials[order] - log_factorials[j] - log_factorials[order - j]
            + j * math.log(rate)
            + (order - j) * math.log1p(-rate)
            + j * (j - 1) / (2 * sigma**2)
            for j in range(order + 1)
        ]  # fmt: skip
        peak = max(logs)
        log_sum = peak + math.log(sum(math.exp(value - peak) for value in logs))
        divergences.append(log_sum / (order - 1))
    return tuple(divergences)
