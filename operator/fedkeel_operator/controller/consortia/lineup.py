"""Tells a Federation's pass which sites its run has, and what those have decided."""

from dataclasses import dataclass

from fedkeel.consortium import names
from fedkeel.consortium.messages import Attendance
from fedkeel.spec.consortium import CONSORTIUM, Consortium
from fedkeel.spec.loader import ManifestError, validated
from fedkeel.spec.schema import Federation
from fedkeel_operator.controller.api import Api, Refused
from fedkeel_operator.controller.claims import find_origin
from fedkeel_operator.controller.consortia import Attendances, Blocked
from fedkeel_operator.controller.consortia.approvals import approvals_of
from fedkeel_operator.controller.consortia.resolving import WAITING_FOR_CONSORTIUM, resolve
from fedkeel_operator.controller.consortia.vault import SECRET_EXPOSED, Vault
from fedkeel_operator.controller.reporting import Finding
from fedkeel_operator.controller.states import is_being_deleted
from fedkeel_operator.manifests.consortium_status import ConsortiumStatus
from fedkeel_operator.manifests.members_note import MembersNote
from fedkeel_operator.manifests.status import INVALID_SPEC, Approval, ConsortiumRun, FederationStatus


@dataclass(frozen=True)
class Lineup:
    """The sites of a run. For a Federation with no consortium, it has only that Federation."""

    federation: Federation
    """It has the consortium's members spelled out, unless there is a blocker."""
    blocker: Finding | None = None
    """Why the sites cannot be worked out."""
    place: ConsortiumRun | None = None
    approvals: list[Approval] | None = None

    @property
    def note(self) -> MembersNote | None:
        """The note that the aggregator has to have. It is None if no member may be admitted."""
        return None if self.blocker else MembersNote.of(self.federation)


def with_offer(status: FederationStatus, lineup: Lineup | None, *, is_active: bool) -> FederationStatus:
    """Return the status with the run's place in its consortium, and with the members' answers.

    A run whose sites cannot be worked out keeps its ID and its pinned members, and has no answers.
    """
    place = status.consortium
    approvals = None
    if lineup and lineup.place:
        place = lineup.place
        approvals = lineup.approvals
    if place:
        place = place.model_copy(update={"active": is_active})
    return status.model_copy(update={"consortium": place, "approvals": approvals})


async def find_lineup(
    api: Api, federation: Federation, status: FederationStatus, attendances: Attendances
) -> Lineup:
    """Work out a run's sites. `status` is that of the same run, before this pass."""
    name = federation.spec.consortium
    if name is None:
        return Lineup(federation)
    try:
        return await _lineup(api, federation, name, status, attendances)
    except Blocked as blocked:
        stalls_run = blocked.reason in (INVALID_SPEC, SECRET_EXPOSED)
        return Lineup(federation, Finding(blocked.reason, str(blocked), stalls_run))
    except Refused as error:
        # Only a lack of rights lasts. For any other error the pass is repeated, and the aggregator stays.
        if error.code != 403:
            raise
        message = f"Cannot work out the members of Consortium {name}: {error}"
        return Lineup(federation, Finding(WAITING_FOR_CONSORTIUM, message))


async def _lineup(
    api: Api, federation: Federation, name: str, status: FederationStatus, attendances: Attendances
) -> Lineup:
    namespace = federation.metadata.namespace
    consortium = await _read_consortium(api, namespace, name)
    roster = await Vault(api, consortium).roster()
    if roster is None:
        raise Blocked(
            WAITING_FOR_CONSORTIUM,
            f"Consortium {name} is not set up yet; see kubectl describe consortium {name}",
        )
    # The stored roster may be a moment behind the spec, and a revocation must not wait for it.
    roster = roster.following(consortium.spec.members)
    pinned = status.consortium.members if status.consortium else None
    resolved = resolve(federation, consortium, roster, await _run_id(api, federation, status), pinned)
    known = ConsortiumStatus.model_validate(consortium.status)
    online = {member.name for member in known.members if member.online}
    attendance = attendances.get((namespace, name), Attendance())
    return Lineup(
        resolved.federation,
        place=ConsortiumRun(name=name, run=resolved.run, members=resolved.pinned, active=False),
        approvals=approvals_of(resolved, status, roster, attendance, online),
    )


async def _read_consortium(api: Api, namespace: str, name: str) -> Consortium:
    body = await api.get(CONSORTIUM, namespace, name)
    if body is None or is_being_deleted(body):
        message = f"There is no Consortium {name} in this namespace; create it, or correct spec.consortium"
        raise Blocked(WAITING_FOR_CONSORTIUM, message)
    try:
        return validated(Consortium, body)
    except ManifestError as error:
        raise Blocked(WAITING_FOR_CONSORTIUM, f"Consortium {name} is invalid: {error}") from None


async def _run_id(api: Api, federation: Federation, status: FederationStatus) -> str:
    """Return the run's ID. A run that has had one keeps it while it cannot use its results claim."""
    origin = await find_origin(api, federation, status.round)
    if isinstance(origin, str):
        return names.run_id(origin)
    if status.consortium:
        return status.consortium.run
    raise Blocked(origin.reason, origin.message)
