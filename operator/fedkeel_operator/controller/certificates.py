"""Keeps each pod's certificate current in its Secret, whatever else is wrong with the Federation."""

from datetime import datetime, timedelta

from fedkeel.pki.authority import Authority, is_due
from fedkeel_operator.controller.api import Refused
from fedkeel_operator.controller.children import Children
from fedkeel_operator.controller.reporting import CHILD_REFUSED, Finding
from fedkeel_operator.controller.states import has_ended, is_going, site_of
from fedkeel_operator.manifests import network, secrets
from fedkeel_operator.manifests.jobs import mounts_secret
from fedkeel_operator.manifests.names import Object

_FULL_CHECK = timedelta(seconds=15)


class Certificates:
    """Losing what it holds between passes costs only time."""

    def __init__(self) -> None:
        self._checked_at: datetime | None = None
        self.trouble: Finding | None = None

    async def tend(self, children: Children, jobs: dict[str, Object]) -> None:
        """Of the Federation, it needs only the metadata and the run's ID."""
        if self._checked_at and children.now - self._checked_at < _FULL_CHECK:
            return
        self._checked_at, self.trouble = children.now, None
        live = [job for job in jobs.values() if not (has_ended(job) or is_going(job))]
        try:
            authority = await children.authority() if live else None
        except Refused as error:
            self._note(error)
            return
        for job in live:
            try:
                if authority:
                    await ensure_certificate(children, authority, job)
            except Refused as error:
                self._note(error)

    def _note(self, error: Refused) -> None:
        self.trouble = self.trouble or Finding(CHILD_REFUSED, f"Cannot replace a certificate: {error}")


async def ensure_certificate(children: Children, authority: Authority, job: Object) -> None:
    federation, api, now, site = children.federation, children.api, children.now, site_of(job)
    namespace, name = (
        federation.metadata.namespace,
        secrets.credentials_secret_name(federation, authority, site),
    )
    if not mounts_secret(job, name):
        return
    found = await api.get("Secret", namespace, name)
    if found and not is_due(secrets.read_certificate(found), now):
        return
    keys = (
        authority.issue_client(site, now)
        if site
        else authority.issue_server([network.aggregator_host(federation)], now)
    )
    secret = secrets.credentials_secret(federation, authority, site, keys)
    if found:
        await api.patch("Secret", namespace, name, {"data": secret["data"]})
    else:
        await api.create(secret)
