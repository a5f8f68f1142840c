"""`fedkeel site enrol`: exchanges an invite for a lasting membership."""

import asyncio
import logging
import time

from fedkeel.consortium.calls import DeskClient
from fedkeel.consortium.messages import Card, Enrolment
from fedkeel.consortium.signing import Signed
from fedkeel.external.preflight import Route, explain
from fedkeel.pki.invites import BadInvite, Invite
from fedkeel.pki.keys import public_part
from fedkeel.standing.keys import Keys, Membership, route_to_desk
from fedkeel.standing.site import Site
from fedkeel.transport.channels import CallFailed

log = logging.getLogger(__name__)

_PATIENCE_SECONDS = 60
_RETRY_SECONDS = 2


def require_fit(site: Site, invite: Invite) -> None:
    """Raise BadInvite unless this site can enrol with the invite."""
    if not invite.consortium_key:
        raise BadInvite("this invite is to one run, and not to a consortium; use `fedkeel join` with it")
    if invite.identity.site != site.file.name:
        raise BadInvite(
            f"the invite is for {invite.identity.site}, and site.yaml names the site {site.file.name}; "
            "correct the name, or ask for the right invite"
        )


async def enrol(site: Site, invite: Invite) -> Membership:
    """Return the site's membership, and enrol for it unless that was done with this very invite.

    Raise BadInvite, Blocked, Rejected or Incompatible, or CallFailed if the desk stays out of reach.
    """
    require_fit(site, invite)
    keys = Keys(site.state_dir)
    known = keys.membership()
    if known and known.invite == invite.fingerprint:
        return known
    if known and known.consortium_key != invite.consortium_key:
        raise BadInvite(
            f"{site.state_dir} belongs to the consortium {known.card.consortium}, and the invite is from "
            "another. Use another stateDir. If the coordinator has set the same consortium up anew, delete "
            "keys/member.json alone, so that the counts of privacy stay"
        )
    route = route_to_desk(invite.address, invite.token.authority, site.file.proxy)
    site.make_folders_private()
    key = keys.key_for(invite.identity.generation)
    request = Enrolment(member=site.file.name, public_key=public_part(key).hex())
    card = (await _ask(route, invite, Signed.of(request, invite.token.key))).opened(
        Card, invite.consortium_key
    )
    membership = Membership(
        address=invite.address,
        consortium_key=invite.consortium_key,
        invite=invite.fingerprint,
        key=key.decode(),
        card=card,
    )
    site.audit_log.write("enrolled", None, {"consortium": card.consortium, "address": invite.address})
    keys.keep_membership(membership)
    return membership


async def _ask(route: Route, invite: Invite, request: Signed) -> Signed:
    give_up_at = time.monotonic() + _PATIENCE_SECONDS
    last_reason = ""
    while True:
        desk = DeskClient.open(route.address, invite.token, route.proxy)
        try:
            return await desk.enrol(request)
        except CallFailed as error:
            reason = await asyncio.to_thread(explain, route, error)
        finally:
            await desk.close()
        if time.monotonic() > give_up_at:
            raise CallFailed(reason)
        if reason != last_reason:
            log.warning("Waiting for the consortium's gateway. %s", reason)
        last_reason = reason
        await asyncio.sleep(_RETRY_SECONDS)
