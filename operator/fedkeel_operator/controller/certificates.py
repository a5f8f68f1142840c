"""Keeps each pod's certificate current in its Secret, whatever else is wrong with the Federation."""

from datetime import datetime, timedelta

from fedkeel.pki.authority import Authority, is_due
from fedkeel_operator.controller.api import Refused
from fedkeel_operator.controller.children import Children
from fedkeel_operator.controller.reporting import CHILD_REFUSED, Finding
from fedkeel_operator.controller.states import has_ended, is_being_deleted, site_of
from fedkeel_operator.manifests import network, secrets
from fedkeel_operator.manifests.jobs import mounts_secret
from fedkeel_operator.manifests.names import Object

_CHECK_INTERVAL = timedelta(seconds=15)


class CertificateRenewer:
    """Replaces the certificates of running Jobs that are missing or due for renewal.

    It remembers only its last check, so an operator that restarts simply checks again.
    """

    def __init__(self) -> None:
        self._checked_at: datetime | None = None
        self.blocker: Finding | None = None
        """The first refusal that the last check met."""

    async def renew(self, children: Children, jobs: dict[str, Object]) -> None:
        """Check the Jobs' certificates, unless that was done a moment ago.

        It reads only the Federation's metadata and `runId`, so it also works while the spec is invalid.
        """
        if self._checked_at and children.now - self._checked_at < _CHECK_INTERVAL:
            return
        self._checked_at = children.now
        self.blocker = None
        live = [job for job in jobs.values() if not (has_ended(job) or is_being_deleted(job))]
        if not live:
            return
        try:
            authority = await children.authority()
        except Refused as error:
            self._record(error)
            return
        if authority is None:
            return
        for job in live:
            try:
                await ensure_certificate(children, authority, job)
            except Refused as error:
                self._record(error)

    def _record(self, error: Refused) -> None:
        if self.blocker is None:
            self.blocker = Finding(CHILD_REFUSED, f"Cannot replace a certificate: {error}")


async def ensure_certificate(children: Children, authority: Authority, job: Object) -> None:
    """Issue a certificate into the Secret that the Job mounts, if it has none or that one is due."""
    federation = children.federation
    namespace = federation.metadata.namespace
    site = site_of(job)
    name = secrets.credentials_secret_name(federation, authority, site)
    if not mounts_secret(job, name):
        return
    found = await children.api.get("Secret", namespace, name)
    if found and not is_due(secrets.read_certificate(found), children.now):
        return
    if site:
        keys = authority.issue_client(site, children.now)
    else:
        keys = authority.issue_server([network.aggregator_host(federation)], children.now)
    secret = secrets.credentials_secret(federation, authority, site, keys)
    if found:
        await children.api.patch("Secret", namespace, name, {"data": secret["data"]})
    else:
        await children.api.create(secret)
