"""Makes a report safe to count, store and show. The site and the aggregator both apply it."""

import math
from dataclasses import replace

from fedkeel import limits
from fedkeel.rounds.tasks import Outcome, Report
from fedkeel.text import printable


def screen(report: Report) -> Report:
    """Refuse a bad weight or bad metric names, leave out non-finite metrics, and bound the text."""
    if report.outcome is Outcome.UNSUPPORTED and not report.order.kind.scores:
        return Report(report.order, Outcome.REFUSED, message="only evaluation is optional")
    if report.outcome is Outcome.LATE:
        return Report(report.order, Outcome.REFUSED, message="only the aggregator can find a task late")
    if report.outcome is not Outcome.OK:
        return Report(
            report.order,
            report.outcome,
            message=printable(" ".join(report.message.split())[: limits.MAX_MESSAGE_CHARS]),
            traceback=printable(report.traceback[-limits.MAX_TRACEBACK_CHARS :]),
            is_lasting=report.is_lasting and report.outcome is Outcome.UNSUPPORTED,
        )
    if problem := _find_problem(report):
        return Report(report.order, Outcome.REFUSED, message=problem)
    finite = {name: value for name, value in sorted(report.metrics.items()) if math.isfinite(value)}
    dropped = ", ".join(sorted(report.metrics.keys() - finite.keys()))
    message = f"metrics left out as NaN or infinite: {dropped}" if dropped else report.message
    return replace(
        report,
        metrics=finite,
        message=printable(message[: limits.MAX_MESSAGE_CHARS]),
        traceback="",
        is_lasting=False,
        tuned=screen(report.tuned) if report.tuned and report.order.score_tuned else None,
    )


def _find_problem(report: Report) -> str | None:
    if not 0 <= report.weight <= limits.MAX_WEIGHT:
        return f"the weight is {report.weight}; return a number from 0 to {limits.MAX_WEIGHT:g}"
    if len(report.metrics) > limits.MAX_METRICS:
        return f"there are {len(report.metrics)} metrics; return at most {limits.MAX_METRICS}"
    for name in report.metrics:
        if not (0 < len(name) <= limits.MAX_METRIC_NAME_CHARS and name.isprintable()):
            return f"rename metric {name!r:.60}: use 1 to {limits.MAX_METRIC_NAME_CHARS} printable characters"
    return None
