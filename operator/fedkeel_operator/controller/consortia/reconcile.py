"""Reconciles one Consortium: keeps its roster, runs its gateway, sends the directory, writes the status."""

from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta

from fedkeel.consortium.messages import Attendance
from fedkeel.pki.authority import Authority
from fedkeel.spec.consortium import CONSORTIUM, Consortium
from fedkeel.spec.loader import ManifestError, validated
from fedkeel.spec.schema import KIND
from fedkeel.status.live import FINAL_PHASES
from fedkeel_operator.controller.api import Api, Refused
from fedkeel_operator.controller.consortia import Attendances, Blocked, reporting
from fedkeel_operator.controller.consortia.directory import DirectoryWriter
from fedkeel_operator.controller.consortia.gateway import apply_gateway
from fedkeel_operator.controller.consortia.invitations import Invitations, delete_invitations
from fedkeel_operator.controller.consortia.link import GatewayLink
from fedkeel_operator.controller.consortia.presence import PresenceTracker
from fedkeel_operator.controller.consortia.roster import Roster
from fedkeel_operator.controller.consortia.runs import RunFinder
from fedkeel_operator.controller.consortia.vault import Vault
from fedkeel_operator.controller.publishing import publish_change
from fedkeel_operator.controller.reporting import CHILD_REFUSED, Finding
from fedkeel_operator.controller.states import is_being_deleted
from fedkeel_operator.controller.workers import RESYNC
from fedkeel_operator.manifests import gateway
from fedkeel_operator.manifests.consortium_status import ConsortiumStatus
from fedkeel_operator.manifests.defaults import Defaults
from fedkeel_operator.manifests.names import Object
from fedkeel_operator.manifests.status import INVALID_SPEC


@dataclass(frozen=True)
class Surroundings:
    """What all the reconcilers of Consortia have in common."""

    api: Api
    defaults: Defaults
    attendances: Attendances
    wake_federation: Callable[[str, str], None]
    control_address: Callable[[Consortium], str] = gateway.control_address


class ConsortiumReconciler:
    """Reconciles the Consortium with this name, including a later one that reuses the name.

    What it remembers between passes only saves work: an operator that restarts finds all that it needs.
    """

    def __init__(
        self, surroundings: Surroundings, namespace: str, name: str, wake: Callable[[], None]
    ) -> None:
        self._surroundings = surroundings
        self._api = surroundings.api
        self._namespace = namespace
        self._name = name
        self._wake = wake
        self._link: GatewayLink | None = None
        self._writer = DirectoryWriter(name)
        self._presence = PresenceTracker()
        self._announced: object = ()
        """What the Federations depend on, as it was when they were last woken."""

    async def close(self) -> None:
        link = self._link
        self._link = None
        self._surroundings.attendances.pop((self._namespace, self._name), None)
        if link:
            await link.close()

    async def reconcile(self, now: datetime) -> timedelta | None:
        """Make one pass. Return how soon another is needed even if nothing changes, or None if none is."""
        body = await self._api.get(CONSORTIUM, self._namespace, self._name)
        found = await self._api.find(KIND, self._namespace)
        federations = [
            federation for federation in found if federation["spec"].get("consortium") == self._name
        ]
        if body is None or is_being_deleted(body):
            await self.close()
            self._announce(None, federations)
            await delete_invitations(self._api, self._namespace, self._name)
            return None
        before = ConsortiumStatus.model_validate(body.get("status", {}))
        after = await self._next_status(body, before, federations, now)
        if after != before:
            await publish_change(self._api, body, after, reporting.events_for(before, after))
        attendance = self._surroundings.attendances.get((self._namespace, self._name), Attendance())
        # A consortium gathers finished runs, and those depend only on its spec.
        if after.observed_generation == before.observed_generation:
            federations = [
                one for one in federations if one.get("status", {}).get("phase") not in FINAL_PHASES
            ]
        self._announce((after, attendance.members), federations)
        return RESYNC

    async def _next_status(
        self, body: Object, before: ConsortiumStatus, federations: list[Object], now: datetime
    ) -> ConsortiumStatus:
        try:
            return await self._serve(validated(Consortium, body), before, federations, now)
        except ManifestError as error:
            blocker = Finding(INVALID_SPEC, str(error))
        except Blocked as blocked:
            blocker = Finding(blocked.reason, str(blocked))
        except Refused as error:
            blocker = Finding(CHILD_REFUSED, str(error))
        return reporting.with_conditions(before, body["metadata"]["generation"], blocker, blocker, now)

    async def _serve(
        self, consortium: Consortium, before: ConsortiumStatus, federations: list[Object], now: datetime
    ) -> ConsortiumStatus:
        """Do all that can be done for a consortium that has a usable roster, and return its next status."""
        address = consortium.spec.external_address
        vault = Vault(self._api, consortium)
        stored = await vault.roster()
        # Store a revocation first, so that nothing else that is wrong can hold it up.
        roster = (stored or Roster.create(now)).following(consortium.spec.members)
        await vault.store(roster, stored)
        stored = roster

        control_address = self._surroundings.control_address(consortium)
        defaults = self._surroundings.defaults
        state = await apply_gateway(self._api, consortium, roster, defaults, control_address, now)
        link = await self._connect(control_address, roster.control)
        online = self._presence.online(link.attendance, {m.name for m in before.members if m.online}, now)
        attendance = self._share(link.attendance)

        invitations = await Invitations.sift(self._api, self._namespace, self._name, roster, now)
        roster = invitations.enrol(roster, attendance.applicants)
        runs = await RunFinder(self._api, consortium, roster, attendance, online).offered_among(federations)
        authority = await _authority_or_problem(vault, now)
        if isinstance(authority, Authority):
            roster = roster.with_desk(authority, address, now)
        # The desk answers an applicant once the directory has its key, so the roster has to have it first.
        await vault.store(roster, stored)

        unsynced = None
        if isinstance(authority, Finding):
            unsynced = authority
        elif not await link.deliver(self._writer.write(roster, authority, runs, invitations.keys(), now)):
            unsynced = state.blocker or reporting.gateway_silent(self._name, link.incompatibility)
        elif address:
            await invitations.certify(roster, authority, address, now)

        problem = state.blocker or unsynced
        if not (problem or address):
            problem = reporting.no_address(self._name, state.load_balancer)
        status = reporting.with_members(before, roster, attendance, online, runs)
        return reporting.with_conditions(status, consortium.metadata.generation, problem, unsynced, now)

    async def _connect(self, address: str, control: Authority) -> GatewayLink:
        if self._link is None or self._link.control != control:
            await self.close()
            self._link = GatewayLink(address, control, self._wake)
            await self._link.wait_for_first_call()
        return self._link

    def _share(self, attendance: Attendance | None) -> Attendance:
        """Give the attendance to the Federations' passes. That of a silent gateway is empty."""
        shared = attendance or Attendance()
        self._surroundings.attendances[self._namespace, self._name] = shared
        return shared

    def _announce(self, news: object, federations: list[Object]) -> None:
        """Wake the consortium's Federations if what they depend on has changed."""
        if news != self._announced:
            self._announced = news
            for federation in federations:
                self._surroundings.wake_federation(self._namespace, federation["metadata"]["name"])


async def _authority_or_problem(vault: Vault, now: datetime) -> Authority | Finding:
    try:
        return await vault.authority(now)
    except Blocked as blocked:
        return Finding(blocked.reason, str(blocked))
