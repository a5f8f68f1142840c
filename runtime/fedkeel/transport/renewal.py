"""Keeps a site's certificates current.

A site presents a long-lived renewal certificate to get a short-lived work certificate, which it uses for its
tasks. Each work certificate has a new key, which stays in memory. See docs/security.md.
"""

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
from fedkeel.transport.chores import spaced
from fedkeel.transport.proxies import Proxy
from fedkeel.transport.site_client import SERVICE, SiteClient

log = logging.getLogger(__name__)

_TIMEOUT_SECONDS = 30
_RETRY_SECONDS = 1
_WAIT_FOR_REPLACEMENT_SECONDS = 30
"""The longest that `wait_while_expired` waits for a new certificate."""
_POLL_SECONDS = 10
"""How often the renewer checks the clock, and whether its credentials have been replaced."""
_RENEW_AFTER = 1 / 3
"""The share of a work certificate's life after which it is renewed.

Renewing this early lets a site outlast an outage of the aggregator of up to two thirds of that life.
"""


@dataclass
class Renewer:
    """Gets a site its work certificates from the aggregator, by presenting a renewal certificate."""

    address: str
    site: str
    credentials: Credentials
    """The renewal certificate and its key, or for `enrol` those of the invite."""
    proxy: Proxy | None = None
    save_certificate: Callable[[Credentials], None] | None = None
    """Stores a new renewal certificate. Only an external site has this."""
    reread: CredentialsSource | None = None
    """Reads the current credentials. Only a site whose files the operator or launcher replaces has this."""
    server_name: str | None = None
    """The name for the TLS hello, by which a consortium's gateway finds the run."""
    _expiry_logged: Credentials | None = field(default=None, init=False)

    @property
    def is_external(self) -> bool:
        return self.save_certificate is not None

    async def check(self) -> messages.Welcome:
        """Ask whether the aggregator accepts the credentials, and get its settings. Nothing is issued."""
        return messages.read_welcome((await self._call(pb.RenewRequest(check_only=True))).welcome)

    async def enrol(self, key: bytes) -> Credentials:
        """Exchange the invite in `credentials` for a renewal certificate for this key."""
        grant = await self._call(pb.RenewRequest(renewal_key=public_part(key)))
        return Credentials(self.credentials.authority, grant.renewal_certificate, key)

    async def serve(self, client: SiteClient) -> None:
        """Keep the client supplied with certificates until cancelled. Raise Rejected if one is refused.

        An external site asks for a work certificate at once. Any other site uses the certificate from the
        operator or the launcher until the aggregator demands a work certificate.
        """
        # `due_at` is when to renew: 0 for now, and infinity while no work certificate is needed. It is
        # wall-clock time, because the monotonic clock stops while a machine sleeps.
        due_at = 0.0 if self.is_external else math.inf
        while True:
            found = self.reread() if self.reread else self.credentials
            if found is not self.credentials:
                self.credentials = found
                log.info("%s: Read a new certificate", self.site, extra={"site": self.site})
                if due_at == math.inf:
                    await client.use(found)
            seconds = due_at - time.time()
            if seconds > 0 and not client.is_uncertified.is_set():
                with contextlib.suppress(TimeoutError):
                    async with asyncio.timeout(min(seconds, spaced(_POLL_SECONDS))):
                        await client.is_uncertified.wait()
                continue
            try:
                due_at = time.time() + await self._renew(client)
            except CallFailed:
                # The failure is not logged, because the site's other calls fail too, and they say why.
                await self.wait_while_expired()
                await asyncio.sleep(_RETRY_SECONDS)
                due_at = 0
            except Incompatible:
                if self.is_external:
                    raise
                # The aggregator has stopped issuing certificates.
                await client.use(self.credentials)
                due_at = math.inf

    async def wait_while_expired(self) -> None:
        """If the certificate from the operator or the launcher has expired, wait for its replacement.

        The wait ends after a while even without one, because this machine's clock may be wrong.
        """
        if not self.reread or Identity.of(self.credentials.certificate).expires_at > datetime.now(UTC):
            return
        expired = self.credentials
        if self._expiry_logged is not expired:
            self._expiry_logged = expired
            advice = "check that the operator is running, because it issues the new one"
            log.error("%s: Its certificate has expired; %s", self.site, advice, extra={"site": self.site})
        for _ in range(_WAIT_FOR_REPLACEMENT_SECONDS // _RETRY_SECONDS):
            await asyncio.sleep(_RETRY_SECONDS)
            if self.reread() is not expired:
                return

    async def _renew(self, client: SiteClient) -> float:
        """Give the client a new work certificate, and return the seconds until the next is due."""
        key = new_key()
        grant = await self._call(pb.RenewRequest(work_key=public_part(key)))
        await client.use(Credentials(self.credentials.authority, grant.work_certificate, key))
        log.info("%s: Got a certificate for %d s", self.site, grant.work_seconds, extra={"site": self.site})
        if self.save_certificate and grant.renewal_certificate:
            self.credentials = replace(self.credentials, certificate=grant.renewal_certificate)
            self.save_certificate(self.credentials)
        return grant.work_seconds * _RENEW_AFTER

    async def _call(self, request: pb.RenewRequest) -> pb.Grant:
        request.speaks.CopyFrom(messages.join_request())
        async with open_channel(self.address, self.credentials, self.proxy, self.server_name) as channel:
            renew: Any = channel.unary_unary(
                f"{SERVICE}/Renew", pb.RenewRequest.SerializeToString, pb.Grant.FromString
            )
            with translated_errors():
                metadata = ((messages.SITE_HEADER, self.site),)
                grant: pb.Grant = await renew(request, metadata=metadata, timeout=_TIMEOUT_SECONDS)
        return grant
