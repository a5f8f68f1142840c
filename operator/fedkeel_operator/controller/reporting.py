"""Works out a Federation's next status, and the Events that the change deserves. No calls are made here."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import datetime

from fedkeel.limits import MAX_MESSAGE_CHARS
from fedkeel.status.live import FINAL_PHASES, Phase, RunStatus
from fedkeel_operator.manifests.status import Condition, FederationStatus

INVALID_SPEC = "InvalidSpec"
CHILD_REFUSED = "ChildRefused"
JOB_FAILED = "JobFailed"
RESULTS_LOST = "ResultsLost"
WAITING_FOR_AGGREGATOR = "WaitingForAggregator"
_TROUBLES = (INVALID_SPEC, CHILD_REFUSED, JOB_FAILED, RESULTS_LOST)
_PROGRESS_EVENTS = 10


@dataclass(frozen=True)
class Finding:
    reason: str
    message: str


@dataclass(frozen=True)
class Event:
    type: str
    reason: str
    message: str


def next_status(
    before: FederationStatus, generation: int, seen: RunStatus | None, trouble: Finding | None, now: datetime
) -> FederationStatus:
    """Only the aggregator's word, `seen`, ends a run. Otherwise the operator's own trouble comes first."""
    phase: Phase = seen.phase if seen else "Pending" if before.phase in FINAL_PHASES else before.phase
    if seen and (phase in FINAL_PHASES or not trouble):
        finding = Finding(seen.reason, seen.message)
    else:
        finding = trouble or Finding(WAITING_FOR_AGGREGATOR, "Waiting for the aggregator's pod to answer")
    message = finding.message[:MAX_MESSAGE_CHARS]
    holds = {
        "Ready": finding.reason == "Training",
        "Complete": phase == "Succeeded",
        "Failed": phase == "Failed",
    }
    since = {
        c.type: c.last_transition_time for c in before.conditions if (c.status == "True") == holds.get(c.type)
    }
    if before.observed_generation != generation and phase in FINAL_PHASES:
        since = {}
    conditions = [
        Condition(
            type=kind,
            status="True" if true else "False",
            reason=finding.reason if true or kind == "Ready" else phase,
            message=message if true or kind == "Ready" else "",
            observed_generation=generation,
            last_transition_time=since.get(kind, now.replace(microsecond=0)),
        )
        for kind, true in holds.items()
    ]
    changes = {
        "phase": phase,
        "message": message,
        "observed_generation": generation,
        "conditions": conditions,
    }
    if seen:
        changes |= {
            name: getattr(seen, name) for name in ("round", "metrics", "best", "collaborators", "warnings")
        }
    return before.model_copy(update=changes)


def ended_at(status: FederationStatus) -> datetime:
    return max(condition.last_transition_time for condition in status.conditions)


def events_for(before: FederationStatus, after: FederationStatus, rounds: int) -> Iterator[Event]:
    reason = next(condition.reason for condition in after.conditions if condition.type == "Ready")
    if not before.images and after.images:
        yield Event("Normal", "Created", "Creating the certificates, the claim, the Service and the Jobs")
    if reason in _TROUBLES and after.message != before.message:
        yield Event("Warning", reason, after.message)
    if before.phase != after.phase == "Running":
        yield Event("Normal", "Started", f"Training from round {after.round + 1} of {rounds}")
    known = _site_problems(before)
    for site, problem in _site_problems(after).items():
        if known.get(site) != problem:
            yield Event("Warning", "TaskFailed", f"{site} failed at {problem}")
    for warning in after.warnings:
        if warning not in before.warnings:
            yield Event("Warning", "RunWarning", warning)
    best = (
        f"; best {after.best.metric} {after.best.value:.4g} in round {after.best.round}" if after.best else ""
    )
    if after.phase in FINAL_PHASES:
        yield Event("Normal" if after.phase == "Succeeded" else "Warning", after.phase, after.message + best)
    elif after.round * _PROGRESS_EVENTS // rounds > before.round * _PROGRESS_EVENTS // rounds:
        yield Event("Normal", "Progress", f"Completed round {after.round} of {rounds}{best}")


def _site_problems(status: FederationStatus) -> dict[str, str]:
    sites = status.collaborators.sites if status.collaborators else []
    return {site.name: site.problem for site in sites if site.problem}
