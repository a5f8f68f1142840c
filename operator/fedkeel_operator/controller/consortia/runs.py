"""Finds the runs that a consortium offers, and puts them in the order in which every member works on them.

It reads them from the Federations' specs and statuses. So an operator that has just started offers the
same runs as before, whether or not it has reconciled those Federations yet.
"""

from bisect import bisect_right
from collections.abc import Sequence, Set
from dataclasses import dataclass
from datetime import datetime
from itertools import accumulate

from fedkeel import limits
from fedkeel.consortium.messages import MAX_MESSAGE_BYTES, Attendance
from fedkeel.pki.authority import Authority
from fedkeel.spec.consortium import Consortium
from fedkeel.spec.loader import ManifestError, parse_federation
from fedkeel.status.live import FINAL_PHASES
from fedkeel_operator.controller.api import Api
from fedkeel_operator.controller.blank_masking import refuse_blank_masking
from fedkeel_operator.controller.consortia import Blocked
from fedkeel_operator.controller.consortia.approvals import approvals_of, can_go_ahead
from fedkeel_operator.controller.consortia.resolving import ResolvedRun, resolve
from fedkeel_operator.controller.consortia.roster import Roster
from fedkeel_operator.controller.states import created_at, is_being_deleted
from fedkeel_operator.manifests import secrets
from fedkeel_operator.manifests.names import Object
from fedkeel_operator.manifests.status import Approval, FederationStatus


@dataclass(frozen=True)
class OfferedRun:
    """An unfinished run of a consortium, with all that its offers need."""

    resolved: ResolvedRun
    authority: Authority
    is_active: bool
    approvals: list[Approval]
    created_at: datetime

    @property
    def name(self) -> str:
        return self.resolved.federation.metadata.name

    @property
    def rank(self) -> tuple[bool, int, datetime, str]:
        """Sorts the runs that can go ahead first, then those that lack fewer approvals, then by age."""
        goes_first = self.is_active and can_go_ahead(self.approvals)
        lacking = sum(approval.decision != "Approved" for approval in self.approvals)
        return not goes_first, lacking, self.created_at, self.name


@dataclass(frozen=True)
class RunFinder:
    """Finds one consortium's runs during one pass."""

    api: Api
    consortium: Consortium
    roster: Roster
    attendance: Attendance
    online: Set[str]

    async def offered_among(self, federations: Sequence[Object]) -> list[OfferedRun]:
        """Return the runs to offer, in order."""
        found = [run for body in federations if (run := await self._offered(body))]
        # A suspended Federation shares its ID with one that continues its run. Only one can be offered.
        by_id: dict[str, OfferedRun] = {}
        for run in sorted(found, key=lambda run: (run.is_active, run.created_at)):
            by_id[run.resolved.run] = run
        ranked = sorted(by_id.values(), key=lambda run: run.rank)[: limits.MAX_OFFERS]
        # The directory is one message, and escaping may double the offers. Later runs wait for room in it.
        totals = list(accumulate(run.resolved.offers_bytes for run in ranked))
        return ranked[: bisect_right(totals, MAX_MESSAGE_BYTES // 3)]

    async def _offered(self, body: Object) -> OfferedRun | None:
        status = FederationStatus.model_validate(body.get("status", {}))
        place = status.consortium
        is_of_this_run = status.run_id == body["spec"].get("runId")
        if not (place and is_of_this_run) or status.phase in FINAL_PHASES or is_being_deleted(body):
            return None
        try:
            refuse_blank_masking(body)
            federation = parse_federation(body)
            resolved = resolve(federation, self.consortium, self.roster, place.run, place.members)
        except (ManifestError, Blocked):
            # The Federation's own pass reports this, and ends its aggregator.
            return None
        name = secrets.authority_secret_name(federation)
        secret = await self.api.get("Secret", federation.metadata.namespace, name)
        if secret is None:
            return None
        approvals = approvals_of(resolved, status, self.roster, self.attendance, self.online)
        return OfferedRun(resolved, secrets.read_authority(secret), place.active, approvals, created_at(body))
