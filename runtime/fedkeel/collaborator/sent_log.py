"""Writes sent.jsonl, an external site's own log of everything that has left it."""

import hashlib
import json
import os
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from fedkeel.masking.digests import cohort_digest
from fedkeel.pooling.parts import Part
from fedkeel.protocol.cohorts import Offer, cohort_from_json
from fedkeel.protocol.tasks import Report
from fedkeel.transport.chunks import Parcel

SENT_LOG = "sent.jsonl"


def describe_sent(report: Report, tensors: Parcel | None, cohort_json: str) -> dict[str, Any]:
    """Return a report's entry. Masked tensors come with the `cohort_json` that they are masked for."""
    entry = {
        "task": report.order.kind,
        "round": report.order.round,
        "attempt": report.order.attempt,
        **_content(report),
    }
    if tensors:
        digest = hashlib.sha256()
        nbytes = 0
        for payload in tensors.content.payloads():
            digest.update(payload.data)
            nbytes += len(payload)
        entry |= {"tensors": tensors.names(), "bytes": nbytes, "sha256": digest.hexdigest()}
    if report.order.exchange:
        entry["exchange"] = report.order.exchange
    if tensors and cohort_json:
        entry["masked"] = _describe_cohort(cohort_json)
    return entry


def append_line(log: Path, entry: dict[str, Any]) -> None:
    """Append an entry with the time, and sync it."""
    entry = {"time": datetime.now(UTC).isoformat(timespec="seconds"), **entry}
    with log.open("a+b") as file:
        # Start a new line if a crash has left part of one.
        size = file.tell()
        if size and os.pread(file.fileno(), 1, size - 1) != b"\n":
            file.write(b"\n")
        file.write(json.dumps(entry).encode() + b"\n")
        file.flush()
        os.fsync(file.fileno())


def _describe_cohort(cohort_json: str) -> dict[str, Any]:
    cohort = cohort_from_json(cohort_json)
    return {"cohort": cohort_digest(cohort), "members": cohort.members}


def _describe_offer(offer: Offer) -> dict[str, Any]:
    """Describe what left in place of a result that the site holds."""
    described: dict[str, Any] = {"task": offer.entry.task, "publicKey": offer.entry.public_key}
    if offer.sums:
        described["sums"] = {info.name: info.shape for info in offer.sums}
    return described


def _describe(name: str, part: Part) -> dict[str, Any]:
    """Describe a pooled metric for the log. Its counts are listed by size and digest, as tensors are."""
    return {
        "kind": part.kind,
        "values": part.values_named(name),
        "bytes": len(part.data),
        "sha256": hashlib.sha256(part.data).hexdigest(),
    }


def _content(report: Report) -> dict[str, Any]:
    found = {"outcome": report.outcome, "weight": report.weight, "metrics": dict(report.metrics)}
    extras = {
        "pooled": {name: _describe(name, part) for name, part in report.pooled.items()},
        "epsilon": report.epsilon,
        "budgetSpent": report.is_budget_spent,
        "held": _describe_offer(report.offer) if report.offer else None,
        "message": report.message,
        "notFinite": report.not_finite,
        "localTensors": report.local_tensors,
        "code": report.software.code,
        "locallyTuned": _content(report.tuned) if report.tuned else None,
    }
    return found | {name: value for name, value in extras.items() if value}
