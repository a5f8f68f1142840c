"""Keeps each pod's certificate current in its Secret, whatever else is wrong with the Federation.

A release from before `fedkeel join` reads its certificate only once. When a pod shows itself to be that old,
its image gets a certificate that lasts. It needs one restart to read that, which could cost a site its state,
so the restart is put off until the short certificate nears its end, and most runs never see it.
"""

import logging
from datetime import UTC, datetime, timedelta

from fedkeel.pki.authority import AUTHORITY_LIFETIME, LIFETIME, REISSUE_AFTER, Authority, is_due
from fedkeel.spec.schema import GROUP
from fedkeel.status.live import FINAL_PHASES, RunStatus
from fedkeel_operator.controller.api import Refused
from fedkeel_operator.controller.children import Children, has_ended
from fedkeel_operator.controller.reporting import CHILD_REFUSED, Finding
from fedkeel_operator.manifests import names, network, secrets
from fedkeel_operator.manifests.jobs import PULL_ANNOTATION, mounts_secret
from fedkeel_operator.manifests.names import Object

log = logging.getLogger(__name__)

_FULL_CHECK = timedelta(seconds=15)
_RESTART_AFTER = LIFETIME - REISSUE_AFTER - timedelta(days=1)
"""From a Job's creation until a day before its first certificate can end."""
_LASTS_FOR = f"{GROUP}/lasts-for"
"""On a Secret with a lasting certificate: the pull annotation of the Jobs that may have it."""
_TOO_LATE_FOR = f"{GROUP}/too-late-for"
"""Beside it: the UID of the Job that began with a short one."""
_RESTART_AT = f"{GROUP}/restart-at"
"""Beside it: when that Job is replaced."""


class Certificates:
    """Losing what it holds between passes costs only time."""

    def __init__(self) -> None:
        self._checked_at: datetime | None = None
        self._dated_jobs: set[str] = set()
        self._restarts: dict[str, datetime] = {}
        self.trouble: Finding | None = None

    @property
    def warnings(self) -> list[str]:
        if not self._restarts:
            return []
        first, *others = sorted(self._restarts, key=lambda name: (self._restarts[name], name))
        return [
            f"Job {first}{f' and {len(others)} more' if others else ''} will be restarted once, at "
            f"{self._restarts[first]:%Y-%m-%d %H:%M} UTC, because an image's fedkeel is too old to renew its "
            "certificate. A site without learner.stateStorage would lose its state, so for a run "
            "that lasts that long, start again with that or with newer images"
        ]

    async def tend(self, children: Children, jobs: dict[str, Object], seen: RunStatus | None) -> None:
        """Of the Federation, it needs only the metadata."""
        live = [j for j in jobs.values() if not (has_ended(j) or "deletionTimestamp" in j["metadata"])]
        dated = {job["metadata"]["uid"] for job in live if _is_dated(job, seen)}
        if not self._checked_at or children.now - self._checked_at >= _FULL_CHECK:
            self._checked_at, self._restarts, self.trouble = children.now, {}, None
        else:
            live = [job for job in live if job["metadata"]["uid"] in dated - self._dated_jobs]
        try:
            if live and (authority := await children.authority()):
                for job in live:
                    await self._tend_job(children, authority, job, is_dated=job["metadata"]["uid"] in dated)
                self._dated_jobs = dated
        except Refused as error:
            self._note(error)

    async def _tend_job(
        self, children: Children, authority: Authority, job: Object, *, is_dated: bool
    ) -> None:
        name = job["metadata"]["name"]
        try:
            restart_at = await ensure_certificate(children, authority, job, is_dated=is_dated)
            if restart_at and restart_at <= children.now:
                log.warning(
                    "%s/%s: restarting with a lasting certificate", job["metadata"]["namespace"], name
                )
                await children.delete_job(job)
            elif restart_at:
                self._restarts[name] = restart_at
        except Refused as error:
            self._note(error)

    def _note(self, error: Refused) -> None:
        self.trouble = self.trouble or Finding(CHILD_REFUSED, f"Cannot replace a certificate: {error}")


async def ensure_certificate(
    children: Children, authority: Authority, job: Object, *, is_dated: bool = False
) -> datetime | None:
    """Return when the Job has to be replaced, if it cannot get the certificate otherwise."""
    federation, api, meta = children.federation, children.api, job["metadata"]
    site = _site(job)
    name = secrets.credentials_secret_name(federation, authority, site)
    if not mounts_secret(job, name):
        return None
    found, image = await api.get("Secret", meta["namespace"], name), meta["annotations"][PULL_ANNOTATION]
    notes = found["metadata"].get("annotations", {}) if found else {}
    if notes.get(_LASTS_FOR) == image:
        # A Job that is about to be created has no UID.
        return _restart_time(job, notes) if notes.get(_TOO_LATE_FOR) == meta.get("uid", "") else None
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
    restart_at, marks = None, {}
    if is_dated:
        restart_at = _restart_time(job, {})
        marks = {_LASTS_FOR: image, _TOO_LATE_FOR: meta["uid"], _RESTART_AT: restart_at.isoformat()}
    if found:
        changes = {"annotations": dict.fromkeys((_LASTS_FOR, _TOO_LATE_FOR, _RESTART_AT)) | marks}
        await api.patch("Secret", meta["namespace"], name, {"metadata": changes, "data": secret["data"]})
    else:
        await api.create(secret | {"metadata": secret["metadata"] | {"annotations": marks}})
    return restart_at


def _restart_time(job: Object, notes: dict[str, str]) -> datetime:
    try:
        return datetime.fromisoformat(notes[_RESTART_AT]).astimezone(UTC)
    except (KeyError, ValueError):
        return datetime.fromisoformat(job["metadata"]["creationTimestamp"]) + _RESTART_AFTER


def _is_dated(job: Object, seen: RunStatus | None) -> bool:
    """A dated aggregator cannot tell which of its sites are, so then all count."""
    if not seen or seen.phase in FINAL_PHASES:
        return False
    return seen.dated_sites is None or _site(job) in seen.dated_sites


def _site(job: Object) -> str | None:
    labels: dict[str, str] = job["metadata"]["labels"]
    return labels.get(names.SITE_LABEL)
