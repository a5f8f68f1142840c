"""What the gRPC handlers share: checking who calls, and ending a transfer that has gone wrong."""

import asyncio
import logging
from datetime import UTC, datetime
from typing import Any, Self

import grpc

from fedkeel.aggregator.access import Access
from fedkeel.aggregator.roster import Roster
from fedkeel.aggregator.rpc.connections import Connections
from fedkeel.aggregator.rpc.transfer_limits import SECONDS_PER_CHUNK, Pace
from fedkeel.pki.identity import Identity, Purpose
from fedkeel.transport import messages
from fedkeel.transport.messages import ProtocolError

log = logging.getLogger(__name__)
Context = grpc.aio.ServicerContext[Any, Any]
Code = grpc.StatusCode


class Gate:
    """Checks that a call comes from a site that may take part."""

    def __init__(self, access: Access, roster: Roster, connections: Connections) -> None:
        self.access = access
        self.roster = roster
        self._connections = connections

    async def authorize(self, context: Context, *, is_under_way: bool = False) -> tuple[str, str]:
        """Return the calling site and its instance, or end the call.

        A call that `is_under_way` has passed this check before. It may go on even if its certificate has
        expired since.
        """
        site, instance = claims(context)
        if self.access.issues_certificates:
            identity = await self.identify(context)
            if identity.purpose is not Purpose.WORK:
                await context.abort(Code.UNAUTHENTICATED, f"{site} needs a work certificate first")
            if identity.expires_at < datetime.now(UTC) and not is_under_way:
                await refuse(context, f"the certificate of {site} has expired", Code.UNAUTHENTICATED)
        else:
            await require_name(context, site, is_under_way=is_under_way)
            await self._require_known(context, site)
            self._connections.note_call(site, context.peer())
        if self.roster.is_outdated(site, instance):
            await context.abort(Code.ABORTED, f"a newer copy of {site} has joined")
        self.roster.heard_from(site)
        return site, instance

    async def identify(self, context: Context) -> Identity:
        """Return the certificate's holder.

        End the call if the certificate is for another site than the call names, or has been revoked.
        """
        identity = presented(context)
        site, _ = claims(context)
        what = "invite" if identity.purpose is Purpose.INVITE else "certificate"
        if identity.site != site:
            await refuse(context, f"the {what} is for {identity.site!r}, not for {site!r:.80}")
        await self._require_known(context, site)
        self._connections.note_call(site, context.peer())
        wanted = self.access.sites[site].entry.generation
        if identity.generation > wanted > 0:
            await refuse(
                context, f"the {what} of {site} is newer than this aggregator's spec", Code.UNAVAILABLE
            )
        if identity.generation != wanted or self.access.is_revoked(site):
            await refuse(context, f"the {what} of {site} has been revoked; ask for a new invite")
        return identity

    async def _require_known(self, context: Context, site: str) -> None:
        if site not in self.access.sites:
            await refuse(context, f"{site!r} is not in spec.collaborators of this federation")


def claims(context: Context) -> tuple[str, str]:
    """The site and the instance that the call's metadata names. Nothing has checked them."""
    metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
    return metadata.get(messages.SITE_HEADER, ""), metadata.get(messages.INSTANCE_HEADER, "")


def presented(context: Context) -> Identity:
    return Identity.of(next(iter(context.auth_context()["x509_pem_cert"])))


async def require_name(context: Context, claimed: str, *, is_under_way: bool = False) -> None:
    """Refuse the call unless its certificate has this name and has not expired.

    This check is for the certificates that the operator or the launcher has issued.
    """
    peer = context.auth_context()
    names = [name.decode() for name in peer.get("x509_common_name", ())]
    if names != [claimed]:
        await refuse(context, f"the certificate is for {', '.join(names)!r}, not for {claimed!r:.80}")
    if Identity.of(next(iter(peer["x509_pem_cert"]))).expires_at < datetime.now(UTC) and not is_under_way:
        advice = "check that the operator is running, because it issues the new one"
        reason = f"the certificate of {claimed} has expired; {advice}"
        await refuse(context, reason, Code.UNAVAILABLE)


async def refuse(context: Context, reason: str, code: Code = Code.PERMISSION_DENIED) -> None:
    log.warning("Refused a call from %s: %s", context.peer(), reason)
    await context.abort(code, reason)


class Transfer:
    """A call that moves tensors. If the transfer breaks the protocol or times out, the site is told why."""

    def __init__(self, context: Context) -> None:
        self.context = context
        self.pace = Pace()
        self._writing: asyncio.Future[None] | None = None

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        if isinstance(error, ProtocolError):
            await self.context.abort(Code.INVALID_ARGUMENT, str(error))
        try:
            if isinstance(error, TimeoutError):
                # Wait for the pending write, because gRPC cannot end a call during one.
                if self._writing:
                    await self._writing
                reason = (
                    f"the transfer moved under 1 MiB in {SECONDS_PER_CHUNK} s, or the site has begun another"
                )
                await self.context.abort(Code.DEADLINE_EXCEEDED, reason)
        finally:
            if self._writing:
                self._writing.cancel()

    async def write(self, message: object) -> None:
        self._writing = asyncio.ensure_future(self.context.write(message))
        async with self.pace.waiting():
            await asyncio.shield(self._writing)
