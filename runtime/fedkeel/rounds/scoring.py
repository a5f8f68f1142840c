"""Turns reports into the history's results, and works out their metrics over all sites."""

import math
from collections.abc import Collection, Mapping

from pydantic.alias_generators import to_snake

from fedkeel.limits import MAX_MESSAGE_CHARS
from fedkeel.protocol.tasks import Outcome, Report
from fedkeel.rounds import pooled
from fedkeel.spec.evaluation import BestRule
from fedkeel.status.history import NOT_FINITE, HistoryLine, ScoredTask, SiteResult

_MAX_WARNINGS = 10


def remarks_on(report: Report) -> str:
    """Return the report's message, and the names of the metrics that were left out for not being finite."""
    remarks = [report.message] if report.message else []
    if report.not_finite:
        remarks.append(f"{NOT_FINITE}{', '.join(report.not_finite)}"[:MAX_MESSAGE_CHARS])
    return "; ".join(remarks)


def site_result(report: Report, best: BestRule | None = None) -> SiteResult:
    """Return a report as it is stored, without its values by class, which spell out the site's matrix.

    The value that picks the `best` model stays, because models may have to be compared site by site.
    """
    left_out = {value for name, part in report.pooled.items() for value in part.names_by_class(name)}
    if best:
        left_out.discard(best.metric)
    return SiteResult(
        outcome=report.outcome,
        weight=report.weight,
        metrics={name: value for name, value in report.own_values.items() if name not in left_out},
        attempts=report.order.attempt,
        message=remarks_on(report) or None,
        not_finite=list(report.not_finite) or None,
        pooled=list(report.pooled) or None,
    )


def with_metrics(
    line: HistoryLine, task: ScoredTask, reports: Mapping[str, Report], best: BestRule | None = None
) -> HistoryLine:
    """Add one kind of task to a history line: each site's result, and the metrics over all sites."""
    merged = pooled.merge(reports)
    values = _over_all_sites(reports, merged)
    changes: dict[str, object] = {}
    if values:
        changes[to_snake(task)] = values
    if merged.records:
        changes["pooled"] = {**(line.pooled or {}), task: merged.records}
    if merged.warnings:
        warnings = [f"The {task} metric {warning}" for warning in merged.warnings[:_MAX_WARNINGS]]
        changes["warnings"] = [*(line.warnings or ()), *warnings]
    results = {site: site_result(report, best) for site, report in reports.items()}
    return line.with_results(task, results).model_copy(update=changes)


def with_scores(
    line: HistoryLine, reports: Mapping[str, Report], bytes_down: int, best: BestRule | None = None
) -> HistoryLine:
    """Add to a model's history line how it scored, and what it took to send it to the sites."""
    line = with_metrics(line, "evaluate", reports, best)
    return line.model_copy(update={"bytes_down": line.bytes_down + bytes_down})


def pooled_result(reports: Mapping[str, Report]) -> SiteResult | None:
    """Return the pooled metrics as the result of one site that has all rows, or None if there are none."""
    if not any(report.pooled for report in reports.values()):
        return None
    merged = pooled.merge(reports)
    return SiteResult(
        outcome=Outcome.OK,
        weight=math.fsum(report.weight for report in reports.values()),
        metrics=merged.values,
        message=". ".join(merged.warnings)[:MAX_MESSAGE_CHARS] or None,
    )


def _over_all_sites(reports: Mapping[str, Report], merged: pooled.Merged) -> dict[str, float]:
    """The pooled values, and each plain metric's mean over the sites that reported it with a weight."""
    pairs: dict[str, list[tuple[float, float]]] = {}
    for report in reports.values():
        if report.weight > 0:
            for name, value in report.metrics.items():
                pairs.setdefault(name, []).append((report.weight, value))
    means = {name: mean(pairs[name]) for name in pairs.keys() - merged.disputed}
    values = means | merged.values

    def detail(name: str) -> tuple[bool, bool, str]:
        """Put derived values last, and those by class after them. The terminal shows only the first few."""
        is_derived = name in merged.values and name not in merged.records
        return is_derived, is_derived and name[-1].isdigit(), name

    return {name: values[name] for name in sorted(values, key=detail)}


def mean(pairs: Collection[tuple[float, float]]) -> float:
    """The mean of (weight, value) pairs."""
    # Dividing the weights by a power of two is exact, and keeps the products from overflowing.
    total, exponent = math.frexp(math.fsum(weight for weight, _ in pairs))
    result = math.fsum(math.ldexp(weight, -exponent) * value for weight, value in pairs) / total
    # Rounding must not take the mean outside the range of the values.
    values = [value for _, value in pairs]
    return min(max(result, min(values)), max(values))
