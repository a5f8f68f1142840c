"""Issues the short-lived certificates: the aggregator's own, and through Renew the sites'."""

import asyncio
import hashlib
import logging
import time
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import replace
from datetime import UTC, datetime, timedelta

from fedkeel.aggregator.rpc.calls import Code, Context, Gate, presented, refuse
from fedkeel.aggregator.rpc.joins import welcome_for
from fedkeel.pki.authority import Authority
from fedkeel.pki.credentials import Credentials
from fedkeel.pki.identity import Identity, Purpose
from fedkeel.pki.keys import load_public
from fedkeel.spec.schema import FederationSpec
from fedkeel.storage.enrolments import Enrolments
from fedkeel.storage.records import StorageError
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport import messages

log = logging.getLogger(__name__)

_RENEWAL_LIFETIME = timedelta(days=30)
"""How long an external site, or the run, may be stopped before the site needs a new invite."""
_CALLS_A_MINUTE = {Purpose.INVITE: 10, Purpose.RENEWAL: 120, Purpose.WORK: 10}


class Issuer:
    """Holds the CA's key, and the aggregator's own certificate."""

    def __init__(
        self, authority: Authority, lifetime_seconds: int, hosts: Sequence[str], enrolments: Enrolments
    ) -> None:
        self.authority = authority
        self.lifetime = timedelta(seconds=lifetime_seconds)
        self.enrolments = enrolments
        self._hosts = hosts
        self._own: Credentials | None = None
        self._own_issued_at = datetime.now(UTC)

    def own_credentials(self) -> Credentials:
        """Return the aggregator's certificate.

        It is replaced after a third of its life, or if the clock goes back.
        """
        now = datetime.now(UTC)
        is_fresh = self._own_issued_at <= now < self._own_issued_at + self.lifetime / 3
        if self._own is None or not is_fresh:
            self._own = self.authority.issue_server(self._hosts, now, self.lifetime)
            self._own_issued_at = now
        return self._own


class Renewals:
    """Answers Renew: an invite gets a renewal certificate, and that certificate gets work certificates."""

    def __init__(self, spec: FederationSpec, gate: Gate, issuer: Issuer | None) -> None:
        self._spec = spec
        self._gate = gate
        self._issuer = issuer
        self._calls: defaultdict[tuple[str, Purpose, int], deque[float]] = defaultdict(deque)

    async def renew(self, request: pb.RenewRequest, context: Context) -> pb.Grant:
        await self._limit_rate(context)
        identity = await self._gate.identify(context)
        issuer = self._issuer
        now = datetime.now(UTC)
        if issuer is None:
            await context.abort(Code.UNIMPLEMENTED, "this aggregator issues no certificates")
        site = identity.site
        is_invite = identity.purpose is Purpose.INVITE
        welcome = await welcome_for(self._spec, self._gate.access.sites[site], request.speaks, context)
        if identity.purpose is Purpose.WORK:
            await refuse(context, f"a work certificate of {site} cannot be used to get another")
        if identity.expires_at < now:
            what = "invite" if is_invite else "renewal certificate"
            await refuse(
                context,
                f"the {what} of {site} expired at {identity.expires_at:%F %T} UTC; ask for a new invite",
            )
        key = b""
        if not request.check_only:
            key = request.renewal_key if is_invite else request.work_key
            try:
                load_public(key)
            except ValueError as error:
                await refuse(context, f"{site}: {error}", Code.INVALID_ARGUMENT)
        if is_invite:
            await self._spend(issuer.enrolments, identity, key, context)
        if request.check_only:
            return pb.Grant(welcome=messages.write_welcome(welcome))
        log.info(
            "%s %s from %s",
            site,
            "enrolled" if is_invite else "renewed its certificate",
            context.peer(),
            extra={"site": site},
        )
        return _grant(issuer, identity, key, now)

    async def _spend(self, enrolments: Enrolments, invite: Identity, key: bytes, context: Context) -> None:
        """Use up an invite. With no key, only check that it is unused.

        The same key may use it again, because the site may never have got the first answer.
        """
        digest = hashlib.sha256(key).hexdigest() if key else None
        try:
            holder = await asyncio.to_thread(enrolments.claim, invite.site, invite.generation, digest)
        except (OSError, StorageError) as error:
            log.warning("Cannot record the enrolment of %s: %s", invite.site, error)
            await context.abort(Code.UNAVAILABLE, "the aggregator cannot use its storage just now")
        if holder not in (None, digest):
            advice = "if not by you, have the site revoked at once; a new invite also needs that"
            await refuse(context, f"the invite of {invite.site} has been used already; {advice}")

    async def _limit_rate(self, context: Context) -> None:
        """Count the calls of each certificate apart, so that no holder can use up another's share."""
        identity = presented(context)
        now = time.monotonic()
        calls = self._calls[identity.site, identity.purpose, identity.generation]
        limit = _CALLS_A_MINUTE[identity.purpose]
        while calls and calls[0] < now - 60:
            calls.popleft()
        if len(calls) >= limit:
            await context.abort(
                Code.RESOURCE_EXHAUSTED, f"{identity.site} has asked {limit} times in a minute; wait"
            )
        calls.append(now)
        if len(calls) == limit:
            log.warning(
                "Refusing further requests for certificates from %s for up to a minute", identity.site
            )


def _grant(issuer: Issuer, caller: Identity, key: bytes, now: datetime) -> pb.Grant:
    grant = pb.Grant()
    renewal = replace(caller, purpose=Purpose.RENEWAL, expires_at=now + _RENEWAL_LIFETIME)
    if caller.purpose is Purpose.INVITE:
        renewal = replace(renewal, public_key=key)
    else:
        work = replace(caller, purpose=Purpose.WORK, expires_at=now + issuer.lifetime, public_key=key)
        grant.work_certificate = issuer.authority.certify(work, now)
        grant.work_seconds = int(issuer.lifetime.total_seconds())
    if caller.generation:
        grant.renewal_certificate = issuer.authority.certify(renewal, now)
    return grant
