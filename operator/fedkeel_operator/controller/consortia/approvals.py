"""Works out where a run stands at each member, and what to tell the user. It makes no API calls."""

from collections.abc import Sequence, Set

from fedkeel.consortium.messages import Attendance, Verdict
from fedkeel.spec.schema import FederationSpec
from fedkeel.spec.secure_aggregation import FEWEST_MEMBERS
from fedkeel.status.live import WAITING_FOR_SITES, RunStatus
from fedkeel.text import printable, some
from fedkeel_operator.controller.consortia.resolving import ResolvedRun
from fedkeel_operator.controller.consortia.roster import Roster
from fedkeel_operator.controller.reporting import SITE_DECLINED, WAITING_FOR_APPROVAL, Finding
from fedkeel_operator.manifests.status import Approval, DecisionName, FederationStatus, Hindrance

_MAX_REASON_CHARS = 400
_NAMES: dict[Verdict, DecisionName] = {
    Verdict.PENDING: "Pending",
    Verdict.APPROVED: "Approved",
    Verdict.DECLINED: "Declined",
    Verdict.REFUSED: "Refused",
}
_HINDRANCES = {"NotEnrolled": "not enrolled", "Offline": "offline", "Queued": "queued behind other runs"}


def approvals_of(
    resolved: ResolvedRun, status: FederationStatus, roster: Roster, attendance: Attendance, online: Set[str]
) -> list[Approval]:
    """Return each member's answer to the run.

    A member that the gateway has not heard from keeps the answer in `status`, while that is for this offer.
    """
    remembered = {approval.site: approval for approval in status.approvals or ()}
    is_active = bool(status.consortium and status.consortium.active)
    approvals = []
    for site, draft in resolved.drafts.items():
        seat = roster.seats[site]
        approval = Approval(site=site, decision="Pending", generation=seat.generation, offer=draft.digest)
        is_queued = False
        presence = attendance.members.get(site)
        earlier = remembered.get(site)
        if seat.public_key and presence:
            decision = presence.standing.decisions.get(draft.federation)
            if decision and decision.offer == approval.offer:
                said = {"decision": _NAMES[decision.verdict], "reason": _tidied(decision.reason)}
                approval = approval.model_copy(update=said)
                is_queued = decision.verdict is Verdict.APPROVED and not decision.is_running
        elif earlier and (earlier.offer, earlier.generation) == (approval.offer, approval.generation):
            approval = earlier
            is_queued = earlier.hindrance == "Queued"
        hindrance: Hindrance | None = None
        if not seat.public_key:
            hindrance = "NotEnrolled"
        elif site not in online:
            hindrance = "Offline"
        elif is_queued and is_active:
            hindrance = "Queued"
        approvals.append(approval.model_copy(update={"hindrance": hindrance}))
    return approvals


def can_go_ahead(approvals: Sequence[Approval]) -> bool:
    """Say whether every site has approved the run and is online."""
    return all(a.decision == "Approved" and a.hindrance in (None, "Queued") for a in approvals)


def refusals(approvals: Sequence[Approval], spec: FederationSpec) -> list[Finding]:
    """Report each site that has declined or refused the run."""
    unwilling = [approval for approval in approvals if approval.decision in ("Declined", "Refused")]
    advice = "Ask the site, or change the run (a frozen field needs a new runId)"
    fewest = 1
    if spec.secure_aggregation:
        fewest = spec.secure_aggregation.min_sites or FEWEST_MEMBERS
    if spec.site_count - len(unwilling) >= fewest:
        advice += (
            ". To go on without it, list the other sites under spec.collaborators, each with external: true"
        )
    findings = []
    for approval in unwilling:
        words = f'"{approval.reason}"' if approval.reason else "it gave no reason"
        message = f"Site {approval.site} has {approval.decision.lower()} the run: {words}. {advice}"
        findings.append(Finding(SITE_DECLINED, message))
    return findings


def delay(approvals: Sequence[Approval], aggregator_status: RunStatus | None) -> Finding | None:
    """Say why the sites that have not said no are not yet connected to the aggregator, if that is known."""
    sites = aggregator_status.collaborators.sites if aggregator_status else []
    connected = {site.name for site in sites if site.connected}
    absent = [approval for approval in approvals if approval.site not in connected]
    if pending := [_described(a) for a in absent if a.decision == "Pending"]:
        return Finding(WAITING_FOR_APPROVAL, f"Waiting for the approval of {some(pending, 10)}")
    if hindered := [_described(a) for a in absent if a.decision == "Approved" and a.hindrance]:
        return Finding(WAITING_FOR_SITES, f"Waiting for {some(hindered, 10)}")
    return None


def _described(approval: Approval) -> str:
    if approval.hindrance:
        return f"{approval.site} ({_HINDRANCES[approval.hindrance]})"
    return approval.site


def _tidied(reason: str) -> str | None:
    """Make a site's text into one short line that cannot control a terminal."""
    return printable(" ".join(reason.split()))[:_MAX_REASON_CHARS] or None
