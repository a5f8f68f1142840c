"""Decides which Invitations are live, answers them, and enrols the sites that present them."""

import json
import logging
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self

from fedkeel.consortium.messages import Applicant, Enrolment
from fedkeel.pki.authority import Authority
from fedkeel.pki.identity import Identity, Purpose
from fedkeel.pki.keys import load_public
from fedkeel.spec.consortium import INVITATION, MAX_INVITE_LIFETIME, InvitationSpec
from fedkeel.spec.loader import ManifestError, validated
from fedkeel.spec.schema import API_VERSION
from fedkeel_operator.controller.api import Api, Refused
from fedkeel_operator.controller.consortia.roster import Roster
from fedkeel_operator.controller.states import created_at, is_being_deleted
from fedkeel_operator.manifests.consortium_status import InvitationStatus
from fedkeel_operator.manifests.names import Object

log = logging.getLogger(__name__)

_REFUSAL_KEPT = timedelta(minutes=10)
"""A refused Invitation is deleted at this age. Until then, whoever made it can read why."""
_CLOCK_SKEW = timedelta(hours=1)
_GRACE = timedelta(days=30)
"""How long an invite's certificate outlasts it. That is short, because others may trust the user's CA."""


@dataclass(frozen=True)
class Invitations:
    """One consortium's live Invitations during one pass."""

    _api: Api
    _live: list[tuple[Object, InvitationSpec]]

    @classmethod
    async def sift(cls, api: Api, namespace: str, consortium: str, roster: Roster, now: datetime) -> Self:
        """Read the consortium's Invitations. Refuse the new ones that are wrong, and delete the dead."""
        live = []
        for body in await _find(api, namespace, consortium):
            status = InvitationStatus.model_validate(body.get("status", {}))
            if status.refusal:
                if now > created_at(body) + _REFUSAL_KEPT:
                    await _delete(api, body)
                continue
            try:
                live.append((body, _live_spec(body, roster, now)))
            except (ManifestError, ValueError) as problem:
                if status.certificate:
                    await _delete(api, body)
                else:
                    await _write_status(api, body, InvitationStatus(refusal=str(problem)))
        return cls(api, live)

    def keys(self) -> dict[str, list[str]]:
        """Return the public keys of the live invites, by member."""
        keys = defaultdict(list)
        for _, spec in self._live:
            keys[spec.member].append(spec.public_key)
        return dict(keys)

    def enrol(self, roster: Roster, applicants: Mapping[str, Applicant]) -> Roster:
        """Return the roster with the key of each applicant that has signed it with a live invite.

        The gateway has checked that too, but is not trusted with who becomes a member.
        """
        keys = self.keys()
        for member, applicant in applicants.items():
            if applicant.invite_key not in keys.get(member, ()) or roster.seats[member].public_key:
                continue
            try:
                enrolment = applicant.enrolment.opened(Enrolment, applicant.invite_key)
                public_key = bytes.fromhex(enrolment.public_key)
                load_public(public_key)
            except ValueError:
                log.warning(
                    "Ignoring an enrolment of %s that its invite has not signed, or with no key", member
                )
                continue
            if enrolment.member == member:
                roster = roster.with_key(member, public_key.hex())
        return roster

    async def certify(self, roster: Roster, authority: Authority, address: str, now: datetime) -> None:
        """Answer those that have no certificate yet. Call it once the desk knows their keys."""
        for body, spec in self._live:
            if body.get("status", {}).get("certificate"):
                continue
            key = bytes.fromhex(spec.public_key)
            identity = Identity(spec.member, Purpose.INVITE, spec.generation, spec.expires_at, key)
            status = InvitationStatus(
                certificate=authority.certify(identity, now, _GRACE).decode(),
                authority=authority.certificate.decode(),
                address=address,
                consortium_key=roster.consortium_key,
            )
            await _write_status(self._api, body, status)


async def delete_invitations(api: Api, namespace: str, consortium: str) -> None:
    """Delete the Invitations to a Consortium that does not exist."""
    for body in await _find(api, namespace, consortium):
        await _delete(api, body)


def _live_spec(body: Object, roster: Roster, now: datetime) -> InvitationSpec:
    """Return an Invitation's spec, or raise an error that says why it is not live."""
    spec = validated(InvitationSpec, body["spec"])
    seat = roster.members.get(spec.member)
    if seat is None:
        raise ValueError(f"{spec.member} is not a member of Consortium {spec.consortium}; add it there first")
    if spec.generation != seat.generation:
        raise ValueError(
            f"{spec.member} is in generation {seat.generation}, and not in {spec.generation}; invite it again"
        )
    if spec.expires_at <= now:
        raise ValueError("spec.expiresAt has passed; check your clock, or give the invite more time")
    if spec.expires_at > now + MAX_INVITE_LIFETIME + _CLOCK_SKEW:
        raise ValueError(f"an invite lasts at most {MAX_INVITE_LIFETIME.days} days; lower spec.expiresAt")
    load_public(bytes.fromhex(spec.public_key))
    return spec


async def _find(api: Api, namespace: str, consortium: str) -> list[Object]:
    found = await api.find_if_served(INVITATION, namespace)
    return [body for body in found if body["spec"]["consortium"] == consortium and not is_being_deleted(body)]


async def _delete(api: Api, body: Object) -> None:
    try:
        await api.delete(INVITATION, body["metadata"]["namespace"], body["metadata"]["name"])
    except Refused as error:
        # One Invitation must not keep the directory, with its revocations, from the gateway.
        log.warning("Cannot delete a dead Invitation: %s", error)


async def _write_status(api: Api, body: Object, status: InvitationStatus) -> None:
    """Write the status, unless the Invitation has changed or gone. Either leads to another pass."""
    meta = {key: body["metadata"][key] for key in ("name", "namespace", "resourceVersion")}
    change = {"apiVersion": API_VERSION, "kind": INVITATION, "metadata": meta}
    try:
        await api.apply(change | {"status": json.loads(status.to_json())}, "status")
    except Refused as error:
        if error.code not in (404, 409):
            log.warning("Cannot answer an Invitation: %s", error)
