"""Makes a report safe to count, store and show. The site and the aggregator both apply it."""

import math
from collections import Counter
from collections.abc import Collection
from dataclasses import replace
from typing import Any

from fedkeel import limits
from fedkeel.protocol.tasks import Kind, Outcome, Report, Software
from fedkeel.text import printable

_MAX_SOFTWARE_CHARS = 135
"""The limit for each part of a report's Software. It is enough for a SHA-512 digest."""


def screen(report: Report) -> Report:
    """Refuse a bad weight or bad metric names, leave out non-finite metrics, and bound the text."""
    notices = tuple(map(_one_line, report.notices[: limits.MAX_NOTICES]))
    epsilon = report.epsilon if report.epsilon is not None and 0 <= report.epsilon < math.inf else None
    software = _screen_software(report.software)
    return _with(_screen_result(report), notices=notices, software=software, epsilon=epsilon)


def _with(report: Report, **changes: Any) -> Report:
    """Return the report with these fields. Most reports have them already, and copying one is slow."""
    if changes.items() <= vars(report).items():
        return report
    return replace(report, **changes)


def _screen_software(software: Software) -> Software:
    return Software(*(_one_line(text[:_MAX_SOFTWARE_CHARS]) for text in vars(software).values()))


def _screen_result(report: Report) -> Report:
    if report.outcome is Outcome.UNSUPPORTED and not report.order.kind.scores:
        return Report(report.order, Outcome.REFUSED, message="only evaluation is optional")
    if report.outcome is Outcome.LATE:
        return Report(report.order, Outcome.REFUSED, message="only the aggregator can find a task late")
    if report.outcome is Outcome.SPENT and report.order.kind is not Kind.TRAIN:
        return Report(report.order, Outcome.REFUSED, message="only training has a privacy budget")
    if report.outcome is not Outcome.OK:
        return Report(
            report.order,
            report.outcome,
            reason=report.reason,
            message=_one_line(report.message),
            exception_type=report.exception_type,
            traceback=printable(report.traceback[-limits.MAX_TRACEBACK_CHARS :]),
            lacks_method=report.lacks_method and report.outcome is Outcome.UNSUPPORTED,
            is_budget_spent=report.outcome is Outcome.SPENT,
        )
    if problem := _find_problem(report):
        return Report(report.order, Outcome.REFUSED, message=problem)
    finite = {name: value for name, value in sorted(report.metrics.items()) if math.isfinite(value)}
    not_finite = sorted({*report.not_finite, *(report.metrics.keys() - finite.keys())})
    tuned = None
    if report.tuned and report.order.score_tuned:
        tuned = screen(report.tuned)
    # Compare the names as lists, because dicts are equal in any order.
    if list(finite) != list(report.metrics):
        report = replace(report, metrics=finite)
    if list(report.pooled) != sorted(report.pooled):
        report = replace(report, pooled=dict(sorted(report.pooled.items())))
    if tuned is not report.tuned:
        report = replace(report, tuned=tuned)
    return _with(
        report,
        not_finite=tuple(not_finite),
        reason=None,
        message=_one_line(report.message),
        traceback="",
        lacks_method=False,
    )


def _one_line(text: str) -> str:
    return printable(" ".join(text.split())[: limits.MAX_MESSAGE_CHARS])


def _find_problem(report: Report) -> str | None:
    if not 0 <= report.weight <= limits.MAX_WEIGHT:
        return f"the weight is {report.weight}; return a number from 0 to {limits.MAX_WEIGHT:g}"
    if report.order.asks_for_an_offer and not (report.offer and report.offer.entry.weight == report.weight):
        return "under secureAggregation a result needs an offer, with the report's weight"
    return _problem_with_names([*report.metrics, *report.pooled]) or _problem_with_pooled(report)


def _problem_with_pooled(report: Report) -> str | None:
    if not report.pooled:
        return None
    nbytes = sum(len(part.data) for part in report.pooled.values())
    if nbytes > limits.MAX_POOLED_BYTES:
        return (
            f"the pooled metrics take {nbytes:,} bytes, of at most {limits.MAX_POOLED_BYTES:,}; return fewer"
        )
    names = list(report.metrics)
    for name, part in report.pooled.items():
        if problem := part.problem():
            return f"the metric {name!r} {problem}"
        names += part.values_named(name)
    for name, uses in Counter(names).items():
        if uses > 1:
            return f"the name {name!r} is also that of a pooled metric's value; rename one of them"
    if problem := _problem_with_names(names):
        return f"with the values that the pooled metrics give, {problem}"
    return None


def _problem_with_names(names: Collection[str]) -> str | None:
    if len(names) > limits.MAX_METRICS:
        return f"there are {len(names)} metrics; return at most {limits.MAX_METRICS}"
    for name in names:
        if not (0 < len(name) <= limits.MAX_METRIC_NAME_CHARS and name.isprintable()):
            return f"rename metric {name!r:.60}: use 1 to {limits.MAX_METRIC_NAME_CHARS} printable characters"
    return None
