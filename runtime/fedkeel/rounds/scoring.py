"""Turns reports into the history's results, and works out the means of their metrics."""

import math
from collections.abc import Collection, Mapping

from fedkeel.limits import MAX_MESSAGE_CHARS
from fedkeel.protocol.tasks import Report
from fedkeel.status.history import NOT_FINITE, HistoryLine, SiteResult


def remarks_on(report: Report) -> str:
    """Return the report's message, and the names of the metrics that were left out for not being finite."""
    remarks = [report.message] if report.message else []
    if report.not_finite:
        remarks.append(f"{NOT_FINITE}{', '.join(report.not_finite)}"[:MAX_MESSAGE_CHARS])
    return "; ".join(remarks)


def site_result(report: Report) -> SiteResult:
    return SiteResult(
        outcome=report.outcome,
        weight=report.weight,
        metrics=dict(report.metrics),
        attempts=report.order.attempt,
        message=remarks_on(report) or None,
        not_finite=list(report.not_finite) or None,
    )


def with_scores(line: HistoryLine, scores: Mapping[str, SiteResult], bytes_down: int) -> HistoryLine:
    """Add to a model's history line how it scored, and what it took to send it to the sites."""
    changes = {"evaluate": weighted_means(scores.values()), "bytes_down": bytes_down}
    return line.with_results("evaluate", scores).model_copy(update=changes)


def weighted_means(results: Collection[SiteResult]) -> dict[str, float]:
    """Each metric's mean over the sites that reported it with a weight. The order has no effect."""
    pairs: dict[str, list[tuple[float, float]]] = {}
    for result in results:
        if result.weight > 0:
            for name, value in result.metrics.items():
                pairs.setdefault(name, []).append((result.weight, value))
    return {name: mean(pairs[name]) for name in sorted(pairs)}


def mean(pairs: Collection[tuple[float, float]]) -> float:
    """The mean of (weight, value) pairs."""
    # Dividing the weights by a power of two is exact, and keeps the products from overflowing.
    total, exponent = math.frexp(math.fsum(weight for weight, _ in pairs))
    result = math.fsum(math.ldexp(weight, -exponent) * value for weight, value in pairs) / total
    # Rounding must not take the mean outside the range of the values.
    values = [value for _, value in pairs]
    return min(max(result, min(values)), max(values))
