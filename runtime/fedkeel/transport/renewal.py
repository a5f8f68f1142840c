"""Keeps a site's certificates current. Each work certificate has a new key, which is never written down."""

import asyncio
import contextlib
import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from typing import Any

from fedkeel.pki.credentials import Credentials, CredentialsSource
from fedkeel.pki.identity import Identity
from fedkeel.pki.keys import new_key, public_part
from fedkeel.transport import federation_pb2 as pb
from fedkeel.transport import messages
from fedkeel.transport.channels import CallFailed, Incompatible, open_channel, translated_errors
from fedkeel.transport.proxies import Proxy
from fedkeel.transport.site_client import SERVICE, SiteClient

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 30
_RETRY_SECONDS = 1
_EXPIRED_SECONDS = 30
_LOOK_SECONDS = 10
"""How often it looks at the clock and at its files."""
_RENEW_AFTER = 1 / 3
"""Of a certificate's life. The rest is how long the aggregator may be away with no call failing for it."""


@dataclass
class Renewer:
    address: str
    site: str
    credentials: Credentials
    """With a renewal certificate."""
    proxy: Proxy | None = None
    keep: Callable[[Credentials], None] | None = None
    """Stores an external site's new renewal certificate."""
    reread: CredentialsSource | None = None
    """For a site whose credentials the operator or the launcher replaces."""
    _mourned: Credentials | None = field(default=None, init=False)

    async def check(self) -> messages.Welcome:
        return messages.read_welcome((await self._call(pb.RenewRequest(check_only=True))).welcome)

    async def enrol(self, key: bytes) -> Credentials:
        """Spend the invite that `credentials` are, on a renewal certificate for this key."""
        grant = await self._call(pb.RenewRequest(renewal_key=public_part(key)))
        return Credentials(self.credentials.authority, grant.renewal_certificate, key)

    async def serve(self, client: SiteClient) -> None:
        """Keep the client certified, once it has been asked to be. Raises Rejected if that is refused."""
        # By the wall clock, because the monotonic one stands still while a machine sleeps.
        due_at = 0.0 if self.keep else math.inf
        while True:
            if self.reread and (found := self.reread()) is not self.credentials:
                self.credentials = found
                log.info("%s: Read a new certificate", self.site, extra={"site": self.site})
                if due_at == math.inf:
                    await client.use(found)
            if (seconds := due_at - time.time()) > 0 and not client.is_uncertified.is_set():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(min(seconds, _LOOK_SECONDS)):
                        await client.is_uncertified.wait()
                continue
            try:
                due_at = time.time() + await self._renew(client)
            except CallFailed:
                # The site's other calls fail too, and they say why.
                await self.wait_while_expired()
                await asyncio.sleep(_RETRY_SECONDS)
                due_at = 0
            except Incompatible:
                if self.keep:
                    raise
                # The aggregator has stopped issuing certificates.
                await client.use(self.credentials)
                due_at = math.inf

    async def wait_while_expired(self) -> None:
        """For the operator's or the launcher's certificate. The wait ends anyway, since our clock may err."""
        if not self.reread or Identity.of(self.credentials.certificate).expires_at > datetime.now(UTC):
            return
        if self._mourned is not (expired := self.credentials):
            self._mourned, advice = expired, "see that the operator runs, which replaces it"
            log.error("%s: Its certificate has expired; %s", self.site, advice, extra={"site": self.site})
        for _ in range(_EXPIRED_SECONDS // _RETRY_SECONDS):
            await asyncio.sleep(_RETRY_SECONDS)
            if self.reread() is not expired:
                return

    async def _renew(self, client: SiteClient) -> float:
        grant = await self._call(pb.RenewRequest(work_key=public_part(key := new_key())))
        await client.use(Credentials(self.credentials.authority, grant.work_certificate, key))
        log.info("%s: Got a certificate for %d s", self.site, grant.work_seconds, extra={"site": self.site})
        if self.keep and grant.renewal_certificate:
            self.credentials = replace(self.credentials, certificate=grant.renewal_certificate)
            self.keep(self.credentials)
        return grant.work_seconds * _RENEW_AFTER

    async def _call(self, request: pb.RenewRequest) -> pb.Grant:
        request.speaks.CopyFrom(messages.join_request())
        async with open_channel(self.address, self.credentials, self.proxy) as channel:
            renew: Any = channel.unary_unary(
                f"{SERVICE}/Renew", pb.RenewRequest.SerializeToString, pb.Grant.FromString
            )
            with translated_errors():
                metadata = ((messages.SITE_HEADER, self.site),)
                grant: pb.Grant = await renew(request, metadata=metadata, timeout=_TIMEOUT_SECONDS)
        return grant
