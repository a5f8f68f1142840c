"""Works out a Consortium's next status, and the Events to post for the change. It makes no API calls."""

from collections.abc import Iterator, Sequence, Set
from datetime import datetime
from itertools import islice

from fedkeel.consortium.messages import Attendance
from fedkeel.limits import MAX_MESSAGE_CHARS
from fedkeel_operator.controller.consortia.roster import Roster
from fedkeel_operator.controller.consortia.runs import OfferedRun
from fedkeel_operator.controller.reporting import Event, Finding
from fedkeel_operator.manifests.consortium_status import (
    MAX_LISTED_DECISIONS,
    READY,
    SYNCED,
    ConsortiumCondition,
    ConsortiumStatus,
    Counts,
    MemberStatus,
)
from fedkeel_operator.manifests.gateway import gateway_name
from fedkeel_operator.manifests.status import DecisionName

_WAITING_FOR_GATEWAY = "WaitingForGateway"
_WAITING_FOR_ADDRESS = "WaitingForAddress"


def gateway_silent(consortium: str, incompatibility: str | None) -> Finding:
    if incompatibility:
        message = f"The gateway does not fit this operator: {incompatibility}. Remove spec.gateway.image"
        return Finding("GatewayIncompatible", message)
    advice = f"if that lasts, see kubectl describe deployment {gateway_name(consortium)}, and its pod"
    return Finding(_WAITING_FOR_GATEWAY, f"Waiting for the gateway to answer; {advice}")


def no_address(consortium: str, load_balancer: str | None) -> Finding:
    hint = f"see kubectl get service {gateway_name(consortium)}"
    if load_balancer:
        hint = f"the load balancer has {load_balancer}"
    return Finding(
        _WAITING_FOR_ADDRESS, f"Set spec.externalAddress to the HOST:PORT that members dial; {hint}"
    )


def with_members(
    before: ConsortiumStatus,
    roster: Roster,
    attendance: Attendance,
    online: Set[str],
    runs: Sequence[OfferedRun],
) -> ConsortiumStatus:
    """Return the status with how each member stands now."""
    decisions: dict[str, dict[str, DecisionName]] = {name: {} for name in roster.members}
    for run in runs:
        for approval in run.approvals:
            decisions[approval.site][run.name] = approval.decision
    members = []
    for name, seat in roster.members.items():
        is_enrolled = seat.public_key is not None
        version = None
        if is_enrolled and (presence := attendance.members.get(name)):
            version = presence.standing.version
        elif is_enrolled and (earlier := before.member(name)):
            version = earlier.version
        members.append(
            MemberStatus(
                name=name,
                generation=seat.generation,
                enrolled=is_enrolled,
                online=is_enrolled and name in online,
                version=version,
                decisions=dict(islice(decisions[name].items(), MAX_LISTED_DECISIONS)),
            )
        )
    counts = Counts(
        members=len(members),
        enrolled=sum(member.enrolled for member in members),
        online=sum(member.online for member in members),
        runs=len(runs),
    )
    return before.model_copy(update={"members": members, "counts": counts})


def with_conditions(
    status: ConsortiumStatus,
    generation: int,
    problem: Finding | None,
    unsynced: Finding | None,
    now: datetime,
) -> ConsortiumStatus:
    """Return the status with its message and conditions.

    `problem` is why the consortium is not ready, and `unsynced` is why the gateway lacks the directory.
    """
    serving = Finding("Serving", "Serving")
    if counts := status.counts:
        summary = f"{counts.enrolled} of {counts.members} members enrolled, {counts.online} online"
        serving = Finding("Serving", summary)
    conditions = [
        _condition(status, READY, problem or serving, problem is None, generation, now),
        _condition(status, SYNCED, unsynced or Finding("AsExpected", ""), unsynced is None, generation, now),
    ]
    changes = {"message": conditions[0].message, "observed_generation": generation, "conditions": conditions}
    return status.model_copy(update=changes)


def events_for(before: ConsortiumStatus, after: ConsortiumStatus) -> Iterator[Event]:
    ready = after.conditions[0]
    if not any((old.type, old.reason) == (READY, ready.reason) for old in before.conditions):
        is_normal = after.holds(READY) or ready.reason in (_WAITING_FOR_GATEWAY, _WAITING_FOR_ADDRESS)
        yield Event("Normal" if is_normal else "Warning", ready.reason, ready.message)
    for member in after.members:
        earlier = before.member(member.name)
        if earlier and member.generation > earlier.generation:
            yield Event("Normal", "Revoked", f"The key and the invites of {member.name} are revoked")
        if earlier and member.enrolled and not earlier.enrolled:
            yield Event("Normal", "Enrolled", f"{member.name} has enrolled")
    for member in before.members:
        if after.member(member.name) is None:
            yield Event("Normal", "Removed", f"{member.name} is no longer a member")


def _condition(
    before: ConsortiumStatus, kind: str, cause: Finding, is_true: bool, generation: int, now: datetime
) -> ConsortiumCondition:
    since = now.replace(microsecond=0)
    for old in before.conditions:
        if old.type == kind and before.holds(kind) == is_true:
            since = old.last_transition_time
    return ConsortiumCondition(
        type=kind,
        status="True" if is_true else "False",
        reason=cause.reason,
        message=cause.message[:MAX_MESSAGE_CHARS],
        observed_generation=generation,
        last_transition_time=since,
    )
