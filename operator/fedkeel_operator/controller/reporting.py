"""Works out a Federation's next status, and the Events that the change deserves. No calls are made here."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from datetime import datetime

from fedkeel.limits import MAX_MESSAGE_CHARS
from fedkeel.status.live import FINAL_PHASES, TRAINING, WAITING_FOR_SITES, WAITING_FOR_STORAGE, RunStatus
from fedkeel_operator.manifests.status import Condition, FederationPhase, FederationStatus, is_stuck

CHILD_REFUSED = "ChildRefused"
RESULTS_LOST = "ResultsLost"
CLAIM_IN_USE = "ClaimInUse"
CLAIM_UNBOUND = "ClaimUnbound"
TASK_FAILED = "TaskFailed"
ROUNDS_MISSED = "RoundsMissed"
QUEUED = "Queued"
WAITING_FOR_AGGREGATOR = "WaitingForAggregator"
MAX_FINDINGS = 5
_PROGRESS_EVENTS = 10
_FROM_THE_AGGREGATOR = (
    "round",
    "seconds_per_round",
    "metrics",
    "best",
    "epsilon",
    "collaborators",
    "warnings",
)


@dataclass(frozen=True)
class Finding:
    reason: str
    message: str


@dataclass(frozen=True)
class Event:
    type: str
    reason: str
    message: str


def who(site: str | None) -> str:
    return f"Site {site}" if site else "The aggregator"


def next_status(
    before: FederationStatus,
    generation: int,
    seen: RunStatus | None,
    trouble: Finding | None,
    now: datetime,
    diagnosed: Sequence[Finding] = (),
    others: Sequence[Finding] = (),
) -> FederationStatus:
    """Only the aggregator's word, `seen`, ends a run. Otherwise the operator's own trouble comes first.

    What is `diagnosed` of the pods explains a wait, and only degrades a run that goes on without them.
    The `others` only degrade it.
    """
    phase = seen.phase if seen else before.phase if before.phase == "Running" else "Pending"
    is_waiting = seen is None or seen.reason == WAITING_FOR_SITES
    cause = trouble or (diagnosed[0] if diagnosed and is_waiting else None)
    if seen and (phase in FINAL_PHASES or not cause):
        cause = Finding(seen.reason, seen.message)
    cause = cause or Finding(WAITING_FOR_AGGREGATOR, "Waiting for the aggregator's pod to answer")
    faults = [finding for finding in diagnosed if finding.reason != QUEUED]
    findings = [] if phase in FINAL_PHASES else [*filter(None, [trouble]), *faults, *others]
    if seen and seen.reason == WAITING_FOR_STORAGE:
        findings.append(Finding(seen.reason, seen.message))
    if seen and phase != "Succeeded":
        problems = (site for site in seen.collaborators.sites if site.problem)
        findings += [Finding(TASK_FAILED, f"{site.name} failed at {site.problem}") for site in problems]
    findings += missed_rounds(seen)
    after = _with_conditions(before, generation, phase, cause, findings, now)
    return _rounded(
        after.model_copy(update={name: getattr(seen, name) for name in _FROM_THE_AGGREGATOR if seen})
    )


def missed_rounds(seen: RunStatus | None) -> list[Finding]:
    """The counts follow the colon, so that each site gets one Event."""
    serious = [absence for absence in (seen.absences if seen else ()) if absence.is_serious]
    return [
        Finding(ROUNDS_MISSED, f"Site {absence.site} has missed rounds: {absence}") for absence in serious
    ]


def suspended(before: FederationStatus, generation: int, jobs_left: int, now: datetime) -> FederationStatus:
    phase: FederationPhase = "Suspended"
    cause = Finding("Suspended", f"Suspended after round {before.round}")
    if jobs_left:
        phase = "Running" if before.phase == "Running" else "Pending"
        cause = Finding("Suspending", "Suspending: waiting for the pods to end")
    after = _with_conditions(before, generation, phase, cause, (), now)
    # With nothing applied, resuming starts a new aggregator, whatever an earlier one still says.
    return after.model_copy(update={"collaborators": None, "applied": None})


def observed_again(before: FederationStatus, generation: int) -> FederationStatus:
    """For an edit that leaves a finished run finished. The first release's conditions become today's."""
    ending = _ending(before)
    same = before.model_copy(update={"observed_generation": generation})
    cause = Finding(ending.reason, ending.message)
    after = _with_conditions(same, generation, before.phase, cause, (), ended_at(before))
    degraded = next(c for c in before.conditions if c.type == "Degraded")
    conditions = [*after.conditions[:-1], degraded.model_copy(update={"observed_generation": generation})]
    return _rounded(after.model_copy(update={"conditions": conditions}))


def ended_at(status: FederationStatus) -> datetime:
    return _ending(status).last_transition_time


def events_for(
    before: FederationStatus, after: FederationStatus, rounds: int, findings: Sequence[Finding] = ()
) -> Iterator[Event]:
    if before.run_id != after.run_id and before.observed_generation:
        name = f"run {after.run_id}" if after.run_id else "the run with no runId"
        yield Event("Normal", "RunChanged", f"Going over to {name}; see kubectl fedkeel runs for the others")
        before = FederationStatus()
    if not before.images and after.images:
        yield Event("Normal", "Created", "Creating the certificates, the claim, the Service and the Jobs")
    if before.phase != after.phase == "Suspended":
        yield Event("Normal", "Suspended", after.message)
    if after.phase != before.phase == "Suspended":
        yield Event("Normal", "Resumed", f"Resuming after round {after.round}")
    # The details after the colon change as Kubernetes tries again.
    told, telling = (
        [line.partition(": ")[0] for line in _degradation(s).splitlines()] for s in (before, after)
    )
    for finding in findings:
        if (subject := _line(finding).partition(": ")[0]) in telling and subject not in told:
            yield Event("Warning", finding.reason, finding.message)
    if before.phase != after.phase == "Running":
        yield Event("Normal", "Started", f"Training from round {after.round + 1} of {rounds}")
    # One round may be lost to a damaged commit, which the aggregator reports itself.
    if after.round < before.round - 1:
        lost = f"The store held round {before.round}, and the run has gone back to round {after.round}"
        yield Event(
            "Warning", RESULTS_LOST, f"{lost}; to keep the earlier run, suspend this one and restore it"
        )
    known = _site_problems(before)
    for site, problem in _site_problems(after).items():
        if known.get(site) != problem:
            yield Event("Warning", TASK_FAILED, f"{site} failed at {problem}")
    for warning in after.warnings:
        if warning not in before.warnings:
            yield Event("Warning", "RunWarning", warning)
    best = (
        f"; best {after.best.metric} {after.best.value:.4g} in round {after.best.round}" if after.best else ""
    )
    if after.phase in FINAL_PHASES:
        if before.phase not in FINAL_PHASES or ended_at(before) != ended_at(after):
            yield Event(
                "Normal" if after.phase == "Succeeded" else "Warning", after.phase, after.message + best
            )
    elif after.round * _PROGRESS_EVENTS // rounds > before.round * _PROGRESS_EVENTS // rounds:
        yield Event("Normal", "Progress", f"Completed round {after.round} of {rounds}{best}")


def _with_conditions(
    before: FederationStatus,
    generation: int,
    phase: FederationPhase,
    cause: Finding,
    findings: Sequence[Finding],
    now: datetime,
) -> FederationStatus:
    cause = Finding(cause.reason, cause.message[:MAX_MESSAGE_CHARS])
    lines = "\n".join(map(_line, findings[:MAX_FINDINGS]))
    if len(findings) > MAX_FINDINGS:
        lines += f"\nand {len(findings) - MAX_FINDINGS} more"
    holds = {
        # Helm and Flux wait for Ready, and give up at Stalled.
        "Ready": (phase == "Running" and cause.reason == TRAINING) or phase in ("Succeeded", "Suspended"),
        "Complete": phase == "Succeeded",
        "Failed": phase == "Failed",
        "Stalled": phase == "Failed" or is_stuck(cause.reason, cause.message),
        "Degraded": bool(findings),
    }
    said = {kind: cause if true or kind == "Ready" else Finding(phase, "") for kind, true in holds.items()}
    said["Degraded"] = Finding(findings[0].reason, lines) if findings else Finding("AsExpected", "")
    since = {
        c.type: c.last_transition_time for c in before.conditions if (c.status == "True") == holds.get(c.type)
    }
    if before.observed_generation != generation and phase in FINAL_PHASES:
        since = {}
    conditions = [
        Condition(
            type=kind,
            status="True" if true else "False",
            reason=said[kind].reason,
            message=said[kind].message,
            observed_generation=generation,
            last_transition_time=since.get(kind, now.replace(microsecond=0)),
        )
        for kind, true in holds.items()
    ]
    changes = {"phase": phase, "message": cause.message, "observed_generation": generation}
    return before.model_copy(update=changes | {"conditions": conditions})


def _ending(status: FederationStatus) -> Condition:
    return next(c for c in status.conditions if c.type in ("Complete", "Failed") and c.status == "True")


def _rounded(status: FederationStatus) -> FederationStatus:
    return status.model_copy(update={"best_rounded": status.best and f"{status.best.value:.4g}"})


def _line(finding: Finding) -> str:
    return " ".join(finding.message.split())[:MAX_MESSAGE_CHARS]


def _degradation(status: FederationStatus) -> str:
    return next((condition.message for condition in status.conditions if condition.type == "Degraded"), "")


def _site_problems(status: FederationStatus) -> dict[str, str]:
    sites = status.collaborators.sites if status.collaborators else []
    return {site.name: site.problem for site in sites if site.problem}
