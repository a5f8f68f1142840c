"""Means of the sites' metrics, and the choice of the best model."""

import math
import re
from collections.abc import Collection

from fedkeel.spec.schema import BestRule, Goal
from fedkeel.status.history import Best, HistoryLine, SiteResult

_DEFAULT_METRICS = ("accuracy", "loss")
_LOWER_IS_BETTER = re.compile("loss|error|mse|mae|perplexity", re.IGNORECASE)


def weighted_means(results: Collection[SiteResult]) -> dict[str, float]:
    """Each metric's mean over the sites that reported it with a weight. The order has no effect."""
    weighted = [result for result in results if result.weight > 0]
    means = {}
    for name in sorted({name for result in weighted for name in result.metrics}):
        pairs = [(result.weight, result.metrics[name]) for result in weighted if name in result.metrics]
        # Dividing the weights by a power of two is exact, and keeps the products from overflowing.
        total, exponent = math.frexp(math.fsum(weight for weight, _ in pairs))
        mean = math.fsum(math.ldexp(weight, -exponent) * value for weight, value in pairs) / total
        values = [value for _, value in pairs]
        means[name] = min(max(mean, min(values)), max(values))
    return means


def choose_best(best: Best | None, line: HistoryLine, rule: BestRule | None) -> Best | None:
    """A model takes over only if it is strictly better. The first score fixes the metric."""
    candidates = (best.metric,) if best else (rule.metric,) if rule else _DEFAULT_METRICS
    metric = next((name for name in candidates if name in line.evaluate), None)
    if metric is None:
        return best
    goal, value = (rule and rule.goal) or _usual_goal(metric), line.evaluate[metric]
    if best and not (value > best.value if goal == "Maximize" else value < best.value):
        return best
    return Best(round=line.round, metric=metric, goal=goal, value=value)


def _usual_goal(metric: str) -> Goal:
    return "Minimize" if _LOWER_IS_BETTER.search(metric) else "Maximize"
