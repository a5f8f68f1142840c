"""What the gRPC handlers share: checking who calls, and ending a transfer that has gone wrong."""

import asyncio
import logging
from datetime import UTC, datetime
from typing import Any, Self

import grpc

from fedkeel.aggregator.coordinator import Coordinator
from fedkeel.aggregator.rpc.transfer_limits import SECONDS_PER_CHUNK, Pace
from fedkeel.pki.identity import Identity, Purpose
from fedkeel.transport import messages
from fedkeel.transport.messages import ProtocolError

log = logging.getLogger(__name__)
Context = grpc.aio.ServicerContext[Any, Any]
Code = grpc.StatusCode


async def authorize(
    context: Context, coordinator: Coordinator, *, is_under_way: bool = False
) -> tuple[str, str]:
    """Return the calling site and its instance. What is under way may outlast its certificate."""
    site, instance = claims(context)
    if coordinator.issues_certificates:
        identity = await identify(context, coordinator)
        if identity.purpose is not Purpose.WORK:
            await context.abort(Code.UNAUTHENTICATED, f"{site} needs a work certificate first")
        if identity.expires_at < datetime.now(UTC) and not is_under_way:
            await refuse(context, f"the certificate of {site} has expired", Code.UNAUTHENTICATED)
    else:
        await require_name(context, site, is_under_way=is_under_way)
        await _require_member(context, coordinator, site)
    if coordinator.roster.is_outdated(site, instance):
        await context.abort(Code.ABORTED, f"a newer copy of {site} has joined")
    coordinator.roster.heard_from(site)
    return site, instance


def claims(context: Context) -> tuple[str, str]:
    metadata: dict[str, Any] = dict(context.invocation_metadata() or ())
    return metadata.get(messages.SITE_HEADER, ""), metadata.get(messages.INSTANCE_HEADER, "")


def presented(context: Context) -> Identity:
    return Identity.of(next(iter(context.auth_context()["x509_pem_cert"])))


async def identify(context: Context, coordinator: Coordinator) -> Identity:
    """The certificate's holder, if that is the site that the call names, and it has not been revoked."""
    identity, (site, _) = presented(context), claims(context)
    what = "invite" if identity.purpose is Purpose.INVITE else "certificate"
    if identity.site != site:
        await refuse(context, f"the {what} is for {identity.site!r}, not for {site!r:.80}")
    await _require_member(context, coordinator, site)
    wanted = coordinator.members[site].entry.generation
    if identity.generation > wanted > 0:
        await refuse(context, f"the {what} of {site} is newer than this aggregator's spec", Code.UNAVAILABLE)
    if identity.generation != wanted or 0 < wanted < coordinator.floors.get(site, 0):
        await refuse(context, f"the {what} of {site} has been revoked; ask for a new invite")
    return identity


async def _require_member(context: Context, coordinator: Coordinator, site: str) -> None:
    if site not in coordinator.members:
        await refuse(context, f"{site!r} is not in spec.collaborators of this federation")


async def require_name(context: Context, claimed: str, *, is_under_way: bool = False) -> None:
    """For a certificate of the operator's or the launcher's."""
    peer = context.auth_context()
    names = [name.decode() for name in peer.get("x509_common_name", ())]
    if names != [claimed]:
        await refuse(context, f"the certificate is for {', '.join(names)!r}, not for {claimed!r:.80}")
    if Identity.of(next(iter(peer["x509_pem_cert"]))).expires_at < datetime.now(UTC) and not is_under_way:
        reason = f"the certificate of {claimed} has expired; see that the operator runs, which replaces it"
        await refuse(context, reason, Code.UNAVAILABLE)


async def refuse(context: Context, reason: str, code: Code = Code.PERMISSION_DENIED) -> None:
    log.warning("Refused a call from %s: %s", context.peer(), reason)
    await context.abort(code, reason)


class Transfer:
    """A call that moves tensors. It answers a broken or timed-out one with the reason."""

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
                # gRPC cannot end a call while a write is under way. Its place has been given up already.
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
