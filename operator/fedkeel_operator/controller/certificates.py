"""Keeps each pod's certificate current in its Secret, whatever else is wrong with the Federation.

A release from before `fedkeel join` reads its certificate only once, and a site that restarted for a new one
could lose its state. So a pod that shows itself to be that old is replaced at once, when it has none yet, and
its image gets a certificate that lasts.
"""

import logging
from datetime import datetime, timedelta

from fedkeel.pki.authority import AUTHORITY_LIFETIME, LIFETIME, Authority, is_due
from fedkeel.spec.schema import GROUP
from fedkeel.status.live import FINAL_PHASES, RunStatus
from fedkeel_operator.controller.children import Children, has_ended
from fedkeel_operator.manifests import names, network, secrets
from fedkeel_operator.manifests.jobs import PULL_ANNOTATION, mounts_secret
from fedkeel_operator.manifests.names import Object

log = logging.getLogger(__name__)

_FULL_CHECK = timedelta(seconds=15)
_LASTS_FOR = f"{GROUP}/lasts-for"
"""On a Secret with a lasting certificate: the pull annotation of the Jobs that may have it."""
_TOO_LATE_FOR = f"{GROUP}/too-late-for"
"""Beside it: the UID of the Job that began with a short one."""


class Certificates:
    """Losing what it holds between passes costs only time."""

    def __init__(self) -> None:
        self._checked_at: datetime | None = None
        self._dated_jobs: set[str] = set()

    async def tend(self, children: Children, jobs: dict[str, Object], seen: RunStatus | None) -> None:
        """Of the Federation, it needs only the metadata."""
        live = [j for j in jobs.values() if not (has_ended(j) or "deletionTimestamp" in j["metadata"])]
        dated = {job["metadata"]["uid"] for job in live if _is_dated(job, seen)}
        if not self._checked_at or children.now - self._checked_at >= _FULL_CHECK:
            self._checked_at = children.now
        else:
            live = [job for job in live if job["metadata"]["uid"] in dated - self._dated_jobs]
        if not live or not (authority := await children.authority()):
            return
        for job in live:
            uid = job["metadata"]["uid"]
            if await ensure_certificate(children, authority, job, is_dated=uid in dated) == uid:
                where = f"{job['metadata']['namespace']}/{job['metadata']['name']}"
                log.warning(
                    "%s: its fedkeel is too old to renew, so it restarts with a lasting certificate", where
                )
                await children.delete_job(job)
        self._dated_jobs = dated


async def ensure_certificate(
    children: Children, authority: Authority, job: Object, *, is_dated: bool = False
) -> str | None:
    """Return the UID of a Job that has to be replaced to get the certificate."""
    federation, api, meta = children.federation, children.api, job["metadata"]
    site = _site(job)
    name = secrets.credentials_secret_name(federation, authority, site)
    if not mounts_secret(job, name):
        return None
    found, image = await api.get("Secret", meta["namespace"], name), meta["annotations"][PULL_ANNOTATION]
    notes = found["metadata"].get("annotations", {}) if found else {}
    if notes.get(_LASTS_FOR) == image:
        return str(notes.get(_TOO_LATE_FOR))
    if found and not (
        is_dated or _LASTS_FOR in notes or is_due(secrets.read_certificate(found), children.now)
    ):
        return None
    now, lifetime = children.now, AUTHORITY_LIFETIME if is_dated else LIFETIME
    keys = (
        authority.issue_client(site, now, lifetime)
        if site
        else authority.issue_server([network.aggregator_host(federation)], now, lifetime)
    )
    secret = secrets.credentials_secret(federation, authority, site, keys)
    marks = {_LASTS_FOR: image, _TOO_LATE_FOR: meta["uid"]} if is_dated else {}
    if found:
        changes = {"annotations": dict.fromkeys((_LASTS_FOR, _TOO_LATE_FOR)) | marks}
        await api.patch("Secret", meta["namespace"], name, {"metadata": changes, "data": secret["data"]})
    else:
        await api.create(secret | {"metadata": secret["metadata"] | {"annotations": marks}})
    return marks.get(_TOO_LATE_FOR)


def _is_dated(job: Object, seen: RunStatus | None) -> bool:
    """A dated aggregator cannot tell which of its sites are, so then all count."""
    if not seen or seen.phase in FINAL_PHASES:
        return False
    return seen.dated_sites is None or _site(job) in seen.dated_sites


def _site(job: Object) -> str | None:
    labels: dict[str, str] = job["metadata"]["labels"]
    return labels.get(names.SITE_LABEL)
