"""Means of the sites' metrics."""

import math
from collections.abc import Collection

from fedkeel.status.history import SiteResult


def weighted_means(results: Collection[SiteResult]) -> dict[str, float]:
    """Each metric's mean over the sites that reported it with a weight. The order has no effect."""
    weighted = [result for result in results if result.weight > 0]
    return {
        name: mean([(result.weight, result.metrics[name]) for result in weighted if name in result.metrics])
        for name in sorted({name for result in weighted for name in result.metrics})
    }


def mean(pairs: Collection[tuple[float, float]]) -> float:
    """The mean of (weight, value) pairs."""
    # Dividing the weights by a power of two is exact, and keeps the products from overflowing.
    total, exponent = math.frexp(math.fsum(weight for weight, _ in pairs))
    result = math.fsum(math.ldexp(weight, -exponent) * value for weight, value in pairs) / total
    values = [value for _, value in pairs]
    return min(max(result, min(values)), max(values))
