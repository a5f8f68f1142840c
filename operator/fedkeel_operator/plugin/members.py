"""Invites and revokes a consortium's members. Neither needs a right to read any Secret."""

import json
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta

import click

from fedkeel.pki.credentials import Credentials
from fedkeel.pki.invites import Invite
from fedkeel.pki.keys import new_key, public_part
from fedkeel.spec.consortium import CONSORTIUMS, INVITATION, INVITATIONS
from fedkeel.spec.schema import API_VERSION, GROUP
from fedkeel.status.live import FINAL_PHASES
from fedkeel_operator.manifests import names
from fedkeel_operator.manifests.consortium_status import SYNCED, ConsortiumStatus, InvitationStatus
from fedkeel_operator.manifests.members_note import MembersNote
from fedkeel_operator.manifests.names import Object
from fedkeel_operator.manifests.status import FederationStatus
from fedkeel_operator.plugin.kubectl import FEDERATIONS, Kubectl

_CONSORTIUMS = f"{CONSORTIUMS}.{GROUP}"
_INVITATIONS = f"{INVITATIONS}.{GROUP}"
_POLL_SECONDS = 0.5


def invite_member(kubectl: Kubectl, consortium: str, site: str, lifetime: timedelta, timeout: int) -> Invite:
    """Have the operator certify a new throwaway key, and return the invite once the desk knows it."""
    give_up_at = time.monotonic() + timeout
    found = _read(kubectl, consortium)
    _place_of(found, site)
    if "externalAddress" not in found["spec"]:
        raise click.ClickException(
            f"Consortium {consortium} has no address yet; set its spec.externalAddress first. "
            f"See kubectl get consortium {consortium} -o wide"
        )
    _wait(lambda: _why_not_seen(_read(kubectl, consortium)), give_up_at)
    status = _status(_read(kubectl, consortium))
    member = status.member(site)
    if member is None:
        raise click.ClickException(f"Consortium {consortium} cannot take {site} in yet: {status.message}")
    key = new_key()
    spec = {
        "consortium": consortium,
        "member": site,
        "generation": member.generation,
        "publicKey": public_part(key).hex(),
        "expiresAt": (datetime.now(UTC) + lifetime).isoformat(timespec="seconds"),
    }
    answer = _ask_for_certificate(kubectl, spec, give_up_at)
    if not (answer.authority and answer.certificate and answer.address and answer.consortium_key):
        raise click.ClickException(f"the operator has refused the invite: {answer.refusal}")
    if member.enrolled:
        click.echo(
            f"{site} has enrolled already, so only the holder of its key can use this invite, to learn a new "
            "address or CA. For a new key, first run "
            f"kubectl fedkeel revoke --consortium {consortium} {site}",
            err=True,
        )
    token = Credentials(answer.authority.encode(), answer.certificate.encode(), key)
    return Invite(answer.address, token, answer.consortium_key)


def revoke_member(kubectl: Kubectl, consortium: str, site: str, timeout: int) -> int:
    """Raise the member's credentialGeneration, and return it once nothing accepts the old key."""
    give_up_at = time.monotonic() + timeout
    found = _read(kubectl, consortium)
    if not _status(found).observed_generation:
        # An earlier Consortium may have left a higher value in the roster, and then this would be no rise.
        _wait(lambda: _why_not_seen(_read(kubectl, consortium)), give_up_at)
    place = _place_of(found, site)
    raised: int = found["spec"]["members"][place]["credentialGeneration"] + 1
    patch = [
        {"op": "test", "path": "/metadata/generation", "value": found["metadata"]["generation"]},
        {"op": "replace", "path": f"/spec/members/{place}/credentialGeneration", "value": raised},
    ]
    kubectl.run("patch", f"{_CONSORTIUMS}/{consortium}", "--type=json", f"--patch={json.dumps(patch)}")

    def who_still_accepts() -> str | None:
        reason = _why_not_revoked(kubectl, consortium, site)
        return reason and f"the revocation is recorded, but {site} may not be locked out yet: {reason}"

    _wait(who_still_accepts, give_up_at)
    return raised


def _ask_for_certificate(kubectl: Kubectl, spec: Object, give_up_at: float) -> InvitationStatus:
    """Create an Invitation, and return the operator's answer. One that gets no certificate is deleted."""
    meta = {"generateName": f"{spec['consortium']}-{spec['member']}-"}
    wanted = {"apiVersion": API_VERSION, "kind": INVITATION, "metadata": meta, "spec": spec}
    name = json.loads(kubectl.run("create", "--filename=-", "--output=json", given=wanted))["metadata"][
        "name"
    ]
    answer = InvitationStatus()

    def why_unanswered() -> str | None:
        nonlocal answer
        found = kubectl.get(_INVITATIONS, name)
        if found is None:
            raise click.ClickException(f"the Invitation {name} has been deleted; try again")
        answer = InvitationStatus.model_validate(found.get("status", {}))
        if answer.certificate or answer.refusal:
            return None
        message = _status(_read(kubectl, spec["consortium"])).message
        return f"the operator has not certified the invite; is it running? The Consortium says: {message}"

    try:
        _wait(why_unanswered, give_up_at)
    finally:
        if not answer.certificate:
            kubectl.run("delete", _INVITATIONS, name, "--ignore-not-found", "--wait=false")
    return answer


def _why_not_revoked(kubectl: Kubectl, consortium: str, site: str) -> str | None:
    found = _read(kubectl, consortium)
    status = _status(found)
    if reason := _why_not_seen(found):
        return reason
    if not status.holds(SYNCED):
        return f"the gateway has not confirmed it. The Consortium says: {status.message}"
    member = status.member(site)

    def is_revoked(generation: int | None) -> bool:
        return generation is not None and (member is None or generation < member.generation)

    # The Federations come before the Jobs. Once a status has the new generation, no pass that knew only the
    # old one can still create a Job.
    for federation in kubectl.find(FEDERATIONS, {}):
        if is_revoked(_generation_in(federation, consortium, site)):
            return f"the operator has not yet gone over Federation {federation['metadata']['name']}"
    for job in kubectl.find("jobs", {names.APP_LABEL: names.APP, names.COMPONENT_LABEL: names.AGGREGATOR}):
        if is_revoked(_generation_admitted_by(job, consortium, site)):
            return f"the old aggregator {job['metadata']['name']} is still there"
    return None


def _generation_in(federation: Object, consortium: str, site: str) -> int | None:
    """Return the site's generation in the status of an unfinished run of this consortium."""
    status = FederationStatus.model_validate(federation.get("status", {}))
    if federation["spec"].get("consortium") != consortium or status.phase in FINAL_PHASES:
        return None
    return next((approval.generation for approval in status.approvals or () if approval.site == site), None)


def _generation_admitted_by(job: Object, consortium: str, site: str) -> int | None:
    """Return the site's generation at an aggregator of this consortium that has not ended.

    A Job is deleted only after its pods, so once it has gone, that aggregator has too.
    """
    note = MembersNote.on(job)
    conditions = job.get("status", {}).get("conditions", ())
    has_ended = any(c["type"] in ("Complete", "Failed") and c["status"] == "True" for c in conditions)
    if note is None or note.consortium != consortium or has_ended:
        return None
    return note.generations.get(site)


def _why_not_seen(consortium: Object) -> str | None:
    meta = consortium["metadata"]
    if _status(consortium).observed_generation == meta["generation"]:
        return None
    return f"the operator has not seen the last edit of Consortium {meta['name']}; is it running?"


def _wait(obstacle: Callable[[], str | None], give_up_at: float) -> None:
    """Wait until `obstacle` returns None. If time runs out, its last answer becomes the error."""
    while reason := obstacle():
        if time.monotonic() > give_up_at:
            raise click.ClickException(reason)
        time.sleep(_POLL_SECONDS)


def _read(kubectl: Kubectl, name: str) -> Object:
    if found := kubectl.get(_CONSORTIUMS, name):
        return found
    raise click.ClickException(f"there is no Consortium {name} in this namespace; try -n")


def _status(consortium: Object) -> ConsortiumStatus:
    return ConsortiumStatus.model_validate(consortium.get("status", {}))


def _place_of(consortium: Object, site: str) -> int:
    """Return the index of the site's entry in `spec.members`."""
    members = [entry["name"] for entry in consortium["spec"]["members"]]
    if site not in members:
        raise click.ClickException(
            f"Consortium {consortium['metadata']['name']} has no member {site}; "
            f"check the name, or add {{name: {site}}} to spec.members"
        )
    return members.index(site)
