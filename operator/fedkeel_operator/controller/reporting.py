"""Works out a Federation's next status, and the Events to post for the change. It makes no API calls.

`before` and `after` are the Federation's status at the start and at the end of a pass.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from fedkeel.limits import MAX_MESSAGE_CHARS
from fedkeel.status.live import FINAL_PHASES, TRAINING, WAITING_FOR_SITES, WAITING_FOR_STORAGE, RunStatus
from fedkeel_operator.manifests.status import Condition, FederationPhase, FederationStatus

CHILD_REFUSED = "ChildRefused"
RESULTS_LOST = "ResultsLost"
CLAIM_IN_USE = "ClaimInUse"
CLAIM_UNBOUND = "ClaimUnbound"
TASK_FAILED = "TaskFailed"
ROUNDS_MISSED = "RoundsMissed"
QUEUED = "Queued"
WAITING_FOR_AGGREGATOR = "WaitingForAggregator"
WAITING_FOR_APPROVAL = "WaitingForApproval"
SITE_DECLINED = "SiteDeclined"
MAX_FINDINGS = 5
"""How many findings the Degraded condition spells out."""
_PROGRESS_EVENTS = 10
"""How many Progress Events a run posts at most, however many rounds it has."""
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
    """Something to tell the user about a run, as the reason and the message of a condition or an Event.

    Details that change over time belong after the message's first colon: see `_subject`.
    """

    reason: str
    message: str
    stalls_run: bool = False
    """Whether the run cannot end until someone acts."""


@dataclass(frozen=True)
class Event:
    """A Kubernetes Event to post on the Federation. Its type is Normal or Warning."""

    type: str
    reason: str
    message: str


def who(site: str | None, pod_number: int = 0) -> str:
    if pod_number:
        return f"Pod {pod_number} of site {site}"
    return f"Site {site}" if site else "The aggregator"


def next_status(
    before: FederationStatus,
    generation: int,
    aggregator_status: RunStatus | None,
    blocker: Finding | None,
    now: datetime,
    job_findings: Sequence[Finding] = (),
    minor_findings: Sequence[Finding] = (),
    delay: Finding | None = None,
) -> FederationStatus:
    """Return the status of a run that is neither suspended nor already over.

    - `aggregator_status` is None if the aggregator does not answer. Only that status can end a run.
    - `blocker` is what keeps the operator from doing its part. It becomes the message until the run ends.
    - `job_findings` say why Jobs have no working pod, or members take no part. The first becomes the
      message of a run that waits. A run that goes on without them is only degraded.
    - `minor_findings` only degrade the run.
    - `delay` is why a consortium's members have not come yet. It does not degrade the run.
    """
    phase = _phase_without_aggregator(before)
    if aggregator_status:
        phase = aggregator_status.phase

    findings = []
    if phase not in FINAL_PHASES:
        if blocker:
            findings.append(blocker)
        findings += [finding for finding in job_findings if finding.reason != QUEUED]
        findings += minor_findings
    findings += storage_wait(aggregator_status)
    if aggregator_status and phase != "Succeeded":
        failing = [site for site in aggregator_status.collaborators.sites if site.problem]
        findings += [Finding(TASK_FAILED, f"{site.name} failed at {site.problem}") for site in failing]
    findings += missed_rounds(aggregator_status)

    causes = [*job_findings, delay] if delay else job_findings
    cause = _main_cause(aggregator_status, blocker, causes)
    after = _with_conditions(before, generation, phase, cause, findings, now)
    if aggregator_status:
        copied = {name: getattr(aggregator_status, name) for name in _FROM_THE_AGGREGATOR}
        after = after.model_copy(update=copied)
    return _with_best_rounded(after)


def missed_rounds(aggregator_status: RunStatus | None) -> list[Finding]:
    """Report the sites that have missed many rounds.

    The counts come after the message's colon, so that a site gets one Event although its counts grow.
    """
    if aggregator_status is None:
        return []
    return [
        Finding(ROUNDS_MISSED, f"Site {absence.site} has missed rounds: {absence}")
        for absence in aggregator_status.absences
        if absence.is_serious
    ]


def storage_wait(aggregator_status: RunStatus | None) -> list[Finding]:
    """Report that the aggregator waits for its store, if it does."""
    if aggregator_status and aggregator_status.reason == WAITING_FOR_STORAGE:
        return [Finding(aggregator_status.reason, aggregator_status.message)]
    return []


def suspended(before: FederationStatus, generation: int, jobs_left: int, now: datetime) -> FederationStatus:
    """Return the status of a run with `spec.suspend`. Its phase is Suspended once all its Jobs have gone."""
    phase: FederationPhase = "Suspended"
    cause = Finding("Suspended", f"Suspended after round {before.round}")
    if jobs_left:
        phase = _phase_without_aggregator(before)
        cause = Finding("Suspending", "Suspending: waiting for the pods to end")
    after = _with_conditions(before, generation, phase, cause, (), now)
    # Clear `applied`, to give the resumed run a new generation. An earlier aggregator's status is then
    # ignored, because its generation differs.
    return after.model_copy(update={"collaborators": None, "applied": None})


def observed_again(before: FederationStatus, generation: int) -> FederationStatus:
    """Return the status of a finished run that stays finished, for example after an edit of its TTL.

    The conditions are rebuilt, which also brings those written by the first release up to date.
    """
    ending = _ending(before)
    observed = {"observed_generation": generation}
    cause = Finding(ending.reason, ending.message)
    current = before.model_copy(update=observed)
    after = _with_conditions(current, generation, before.phase, cause, (), ended_at(before))
    # Keep the old Degraded condition. It cannot be rebuilt, because its findings went with the aggregator.
    degraded = next(c for c in before.conditions if c.type == "Degraded")
    conditions = [c for c in after.conditions if c.type != "Degraded"]
    conditions.append(degraded.model_copy(update=observed))
    return _with_best_rounded(after.model_copy(update={"conditions": conditions}))


def ended_at(status: FederationStatus) -> datetime:
    return _ending(status).last_transition_time


def events_for(
    before: FederationStatus, after: FederationStatus, rounds: int | None, findings: Sequence[Finding] = ()
) -> Iterator[Event]:
    """Yield the Events for a change of status. `rounds` is how many the run will take, if that is known."""
    if before.run_id != after.run_id and before.observed_generation:
        name = f"run {after.run_id}" if after.run_id else "the run with no runId"
        yield Event("Normal", "RunChanged", f"Going over to {name}; see kubectl fedkeel runs for the others")
        before = FederationStatus()
    if not before.images and after.images:
        yield Event("Normal", "Created", "Creating the certificates, the claim, the Service and the Jobs")
    has_new_phase = before.phase != after.phase
    if has_new_phase and after.phase == "Suspended":
        yield Event("Normal", "Suspended", after.message)
    if has_new_phase and before.phase == "Suspended":
        yield Event("Normal", "Resumed", f"Resuming after round {after.round}")
    new_subjects = _degraded_subjects(after) - _degraded_subjects(before)
    for finding in findings:
        if _subject(_line(finding)) in new_subjects:
            yield Event("Warning", finding.reason, finding.message)
    if _waits_for_approval(after) and not _waits_for_approval(before):
        yield Event("Normal", WAITING_FOR_APPROVAL, after.message)
    if has_new_phase and after.phase == "Running":
        if rounds:
            yield Event("Normal", "Started", f"Training from round {after.round + 1} of {rounds}")
        else:
            yield Event("Normal", "Started", "The workflow is under way")
    yield from _run_warnings(before, after)
    yield from _progress_events(before, after, rounds)


def _run_warnings(before: FederationStatus, after: FederationStatus) -> Iterator[Event]:
    # Warn only if the run has gone back by more than one round. A damaged commit may cost one round,
    # and the aggregator reports that itself.
    if after.round < before.round - 1:
        lost = f"The store held round {before.round}, and the run has gone back to round {after.round}"
        advice = "to keep the earlier run, suspend this one and restore it"
        yield Event("Warning", RESULTS_LOST, f"{lost}; {advice}")
    known = _site_problems(before)
    for site, problem in _site_problems(after).items():
        if known.get(site) != problem:
            yield Event("Warning", TASK_FAILED, f"{site} failed at {problem}")
    for warning in after.warnings:
        if warning not in before.warnings:
            yield Event("Warning", "RunWarning", warning)


def _progress_events(
    before: FederationStatus, after: FederationStatus, rounds: int | None
) -> Iterator[Event]:
    """Yield an Event when the run has ended, or has completed another tenth of its rounds."""
    best = ""
    if after.best:
        best = f"; best {after.best.metric} {after.best.value:.4g} in round {after.best.round}"
    if after.phase in FINAL_PHASES:
        if before.phase not in FINAL_PHASES or ended_at(before) != ended_at(after):
            kind = "Normal" if after.phase == "Succeeded" else "Warning"
            yield Event(kind, after.phase, after.message + best)
    elif rounds and _tenths_done(after, rounds) > _tenths_done(before, rounds):
        yield Event("Normal", "Progress", f"Completed round {after.round} of {rounds}{best}")


def _waits_for_approval(status: FederationStatus) -> bool:
    return any((c.type, c.reason) == ("Ready", WAITING_FOR_APPROVAL) for c in status.conditions)


def _tenths_done(status: FederationStatus, rounds: int) -> int:
    return status.round * _PROGRESS_EVENTS // rounds


def _phase_without_aggregator(before: FederationStatus) -> FederationPhase:
    return "Running" if before.phase == "Running" else "Pending"


def _main_cause(
    aggregator_status: RunStatus | None, blocker: Finding | None, job_findings: Sequence[Finding]
) -> Finding:
    """Choose what the status gives as its message, and as the reason of the Ready condition."""
    if aggregator_status and aggregator_status.phase in FINAL_PHASES:
        return Finding(aggregator_status.reason, aggregator_status.message)
    if blocker:
        return blocker
    is_waiting = aggregator_status is None or aggregator_status.reason == WAITING_FOR_SITES
    if job_findings and is_waiting:
        return job_findings[0]
    if aggregator_status:
        return Finding(aggregator_status.reason, aggregator_status.message)
    return Finding(WAITING_FOR_AGGREGATOR, "Waiting for the aggregator's pod to answer")


def _with_conditions(
    before: FederationStatus,
    generation: int,
    phase: FederationPhase,
    cause: Finding,
    findings: Sequence[Finding],
    now: datetime,
) -> FederationStatus:
    """Return `before` with this phase, the message of `cause`, and all the conditions that follow."""
    cause = replace(cause, message=cause.message[:MAX_MESSAGE_CHARS])
    is_training = phase == "Running" and cause.reason == TRAINING
    holds = {
        # Helm and Flux wait for Ready, and give up at Stalled.
        "Ready": is_training or phase in ("Succeeded", "Suspended"),
        "Complete": phase == "Succeeded",
        "Failed": phase == "Failed",
        "Stalled": phase == "Failed" or cause.stalls_run,
        "Degraded": bool(findings),
    }
    unchanged_since = {}
    for old in before.conditions:
        was_true = old.status == "True"
        if was_true == holds.get(old.type):
            unchanged_since[old.type] = old.last_transition_time
    if before.observed_generation != generation and phase in FINAL_PHASES:
        # Reset every transition time. An edited run has ended anew, even if no status showed it running
        # in between.
        unchanged_since = {}
    conditions = []
    for kind, is_true in holds.items():
        if kind == "Degraded":
            explanation = _summary(findings)
        elif is_true or kind == "Ready":
            explanation = cause
        else:
            explanation = Finding(phase, "")
        conditions.append(
            Condition(
                type=kind,
                status="True" if is_true else "False",
                reason=explanation.reason,
                message=explanation.message,
                observed_generation=generation,
                last_transition_time=unchanged_since.get(kind, now.replace(microsecond=0)),
            )
        )
    changes = {"phase": phase, "message": cause.message, "observed_generation": generation}
    return before.model_copy(update=changes | {"conditions": conditions})


def _summary(findings: Sequence[Finding]) -> Finding:
    """Return the reason and the message of the Degraded condition, which has a line for each finding."""
    if not findings:
        return Finding("AsExpected", "")
    lines = [_line(finding) for finding in findings[:MAX_FINDINGS]]
    if len(findings) > MAX_FINDINGS:
        lines.append(f"and {len(findings) - MAX_FINDINGS} more")
    return Finding(findings[0].reason, "\n".join(lines))


def _ending(status: FederationStatus) -> Condition:
    return next(c for c in status.conditions if c.type in ("Complete", "Failed") and c.status == "True")


def _with_best_rounded(status: FederationStatus) -> FederationStatus:
    rounded = f"{status.best.value:.4g}" if status.best else None
    return status.model_copy(update={"best_rounded": rounded})


def _line(finding: Finding) -> str:
    return " ".join(finding.message.split())[:MAX_MESSAGE_CHARS]


def _degraded_subjects(status: FederationStatus) -> set[str]:
    message = next((c.message for c in status.conditions if c.type == "Degraded"), "")
    return {_subject(line) for line in message.splitlines()}


def _subject(line: str) -> str:
    """Return what a line of the Degraded condition is about: the part before its first colon.

    A finding gets one Event, although the details after the colon change as Kubernetes tries again.
    The condition's message is parsed because no other field of the status records what has been reported.
    """
    return line.partition(": ")[0]


def _site_problems(status: FederationStatus) -> dict[str, str]:
    sites = status.collaborators.sites if status.collaborators else []
    return {site.name: site.problem for site in sites if site.problem}
