"""Fills in the typed fields that a peer of the first release sends only inside text, and says what it lacks.

No other code reads a peer's message or a model's id for meaning.
"""

import re
from dataclasses import replace

from fedkeel.limits import MAX_MESSAGE_CHARS
from fedkeel.protocol.references import OFFERED, Reference
from fedkeel.protocol.tasks import Outcome, Reason, Report
from fedkeel.status.history import NOT_FINITE

_MODEL_ID = re.compile(
    r"((?P<offered>offered)-|(?P<owner>[^/]+)/)?(?P<round>[0-9]{1,9})-(?P<crc32>[0-9a-f]{8})"
)


def reference_in(model_id: str) -> Reference | None:
    """Return None if the id has no form that the first release knew."""
    found = _MODEL_ID.fullmatch(model_id)
    if not found:
        return None
    owner = OFFERED if found["offered"] else found["owner"]
    return Reference(int(found["round"]), int(found["crc32"], 16), owner or "")


def without_pooled_metrics(report: Report) -> Report:
    """Leave out, with a message, the pooled metrics. That release's aggregator would drop them in silence."""
    tuned = without_pooled_metrics(report.tuned) if report.tuned else None
    if not report.pooled:
        return replace(report, tuned=tuned)
    left_out = f"metrics left out until the aggregator is upgraded to pool them: {', '.join(report.pooled)}"
    message = "; ".join(filter(None, (left_out, report.message)))[:MAX_MESSAGE_CHARS]
    return replace(report, pooled={}, message=message, tuned=tuned)


def with_typed_fields(report: Report) -> Report:
    if report.outcome is Outcome.ABORTED and report.message.startswith(Reason.DISK_FULL):
        return replace(report, reason=Reason.DISK_FULL)
    if report.outcome is Outcome.OK and report.message.startswith(NOT_FINITE):
        names = report.message.removeprefix(NOT_FINITE)[:MAX_MESSAGE_CHARS].split(", ")
        return replace(report, message="", not_finite=tuple(names))
    return report
