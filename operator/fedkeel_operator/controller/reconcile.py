"""One pass over one Federation: read it, mend its children, write its status once, then post Events."""

import json
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timedelta

from fedkeel.pki.authority import Authority
from fedkeel.spec.fields import MAX_NAME_CHARS
from fedkeel.spec.loader import ManifestError, parse_federation
from fedkeel.spec.schema import KIND, Federation, Metadata
from fedkeel.status.live import FINAL_PHASES, WAITING_FOR_STORAGE, RunStatus
from fedkeel_operator.controller import custody, reporting
from fedkeel_operator.controller.api import Api, Refused
from fedkeel_operator.controller.certificates import Certificates
from fedkeel_operator.controller.children import Children, NameTaken, has_ended
from fedkeel_operator.controller.diagnosis import PULL_FAILED, Diagnosis
from fedkeel_operator.controller.link import Link
from fedkeel_operator.controller.mending import Mender
from fedkeel_operator.controller.publishing import publish
from fedkeel_operator.controller.reporting import Finding
from fedkeel_operator.manifests import claims, names, network
from fedkeel_operator.manifests.defaults import Defaults
from fedkeel_operator.manifests.names import Object
from fedkeel_operator.manifests.status import INVALID_SPEC, Applied, FederationStatus, StorageStatus

RESYNC = timedelta(seconds=10)
_DIAGNOSIS_LASTS = timedelta(seconds=4)
_STRAGGLER_GRACE = timedelta(seconds=30)


class Reconciler:
    """Losing what it holds between passes costs only time."""

    def __init__(
        self, api: Api, defaults: Defaults, namespace: str, name: str, wake: Callable[[], None]
    ) -> None:
        self._api = api
        self._defaults = defaults
        self._namespace = namespace
        self._name = name
        self._wake = wake
        self._link: Link | None = None
        self._uid, self._mender, self._reclaimed_for = "", Mender(), 0
        self._certificates = Certificates()
        self._diagnosed: dict[str, Finding] = {}
        self._diagnosed_at: datetime | None = None

    async def close(self) -> None:
        link, self._link = self._link, None
        if link:
            await link.close()

    async def reconcile(self, now: datetime) -> timedelta | None:
        """Return how soon there is more to do even if nothing changes."""
        if (body := await self._read()) is None:
            return None
        try:
            return await self._pass_over(body, now)
        except Refused:
            # Writes are refused once the Federation has gone. A new one of its name gets a pass of its own.
            if (current := await self._read()) and current["metadata"]["uid"] == self._uid:
                raise
            return None

    async def _read(self) -> Object | None:
        body = await self._api.get(KIND, self._namespace, self._name)
        return None if body is None or "deletionTimestamp" in body["metadata"] else body

    async def _pass_over(self, body: Object, now: datetime) -> timedelta | None:
        if body["metadata"]["uid"] != self._uid:
            # A new Federation of the same name must not be given the old one's outcome.
            await self.close()
            self._uid, self._mender, self._reclaimed_for = body["metadata"]["uid"], Mender(), 0
            self._certificates = Certificates()
        generation = body["metadata"]["generation"]
        before = FederationStatus.model_validate(body.get("status", {}))
        try:
            federation = parse_federation(body)
        except ManifestError as error:
            trouble = Finding(INVALID_SPEC, str(error))
            after = reporting.next_status(before, generation, None, trouble, now)
            await publish(self._api, body, before, after, [trouble])
            return await self._keep_pods_going(body, now)
        applied = _applied(federation, before)
        is_unchanged = (
            applied == before.applied if before.applied else before.observed_generation == generation
        )
        is_over = is_unchanged and before.phase in FINAL_PHASES
        # The children know only the generation that last changed the run.
        meta = federation.metadata.model_copy(update={"generation": applied.generation})
        children = Children(self._api, federation.model_copy(update={"metadata": meta}), now)
        jobs = await children.jobs()
        if self._reclaimed_for != generation:
            await custody.apply_reclaim_policy(self._api, federation)
            self._reclaimed_for = generation
        # Suspending a failed run, and then resuming it, is how to try again with the same spec.
        if federation.spec.suspend and not (is_over and before.phase == "Succeeded"):
            await self.close()
            for job in jobs.values():
                await children.delete_job(job)
            await publish(self._api, body, before, reporting.suspended(before, generation, len(jobs), now))
            return RESYNC if jobs else None
        findings: list[Finding] = []
        if is_over:
            after = reporting.observed_again(before, generation)
        else:
            after, findings = await self._advance(before, generation, children, jobs)
        after = after.model_copy(update={"applied": applied})
        await publish(self._api, body, before, after, findings)
        return await self._wind_down(children, jobs, after) if after.phase in FINAL_PHASES else RESYNC

    async def _keep_pods_going(self, body: Object, now: datetime) -> timedelta | None:
        """Those of the last valid spec go on training."""
        meta = Metadata.model_construct(
            name=self._name, namespace=self._namespace, uid=body["metadata"]["uid"]
        )
        without_spec = Federation.model_construct(metadata=meta)  # type: ignore[call-arg]
        children = Children(self._api, without_spec, now)
        # A name that is too long for a label has never had pods.
        jobs = await children.jobs() if len(self._name) <= MAX_NAME_CHARS else {}
        await self._certificates.tend(children, jobs, None)
        return None if all(map(has_ended, jobs.values())) else RESYNC

    async def _advance(
        self, before: FederationStatus, generation: int, children: Children, jobs: dict[str, Object]
    ) -> tuple[FederationStatus, list[Finding]]:
        federation = children.federation
        if (authority := self._mender.authority) and _is_ready(jobs.get(names.aggregator_name(federation))):
            await self._connect(children, authority)
        seen = self._link.status_for(federation.metadata.generation) if self._link else None
        diagnosed = await self._diagnose(jobs, seen, children.now)
        cannot_pull = [uid for uid, finding in diagnosed.items() if finding.reason == PULL_FAILED]
        # The chart's images are pinned, unless they have been wrong from the start.
        images = (
            before.images if before.images and (before.round or not cannot_pull) else self._defaults.images
        )
        try:
            trouble = await self._mender.mend(
                children,
                jobs,
                replace(self._defaults, images=images),
                before.round,
                is_training=seen is not None and seen.phase not in FINAL_PHASES,
                cannot_pull=cannot_pull,
            )
        except (Refused, NameTaken) as error:
            trouble = Finding(reporting.CHILD_REFUSED, str(error))
        await self._certificates.tend(children, jobs, seen)
        trouble = trouble or self._certificates.trouble
        if seen and seen.phase not in FINAL_PHASES:
            seen = seen.model_copy(update={"warnings": [*seen.warnings, *self._certificates.warnings]})
        if not authority and self._mender.authority:
            self._wake()
        after = reporting.next_status(
            before, generation, seen, trouble, children.now, list(diagnosed.values())
        )
        url = claims.results_url(federation)
        storage = StorageStatus(url=url, claim_name=None if url else claims.results_claim_name(federation))
        findings = [*filter(None, [trouble]), *diagnosed.values(), *reporting.missed_rounds(seen)]
        if seen and seen.reason == WAITING_FOR_STORAGE:
            findings.append(Finding(seen.reason, seen.message))
        return after.model_copy(update={"images": images, "storage": storage}), findings

    async def _diagnose(
        self, jobs: dict[str, Object], seen: RunStatus | None, now: datetime
    ) -> dict[str, Finding]:
        live = {
            job["metadata"]["uid"]: job for job in jobs.values() if "deletionTimestamp" not in job["metadata"]
        }
        suspects = [job for job in live.values() if not _is_ready(job) or job["status"].get("failed")]
        if not suspects or (seen and seen.phase in FINAL_PHASES):
            self._diagnosed = {}
        elif not self._diagnosed_at or now - self._diagnosed_at >= _DIAGNOSIS_LASTS:
            # The aggregator's comes first, because no site can work without it.
            suspects.sort(key=lambda job: names.SITE_LABEL in job["metadata"]["labels"])
            self._diagnosed = await Diagnosis(self._api, self._namespace, self._name, now).of(suspects)
            self._diagnosed_at = now
        return {uid: finding for uid, finding in self._diagnosed.items() if uid in live}

    async def _wind_down(
        self, children: Children, jobs: dict[str, Object], status: FederationStatus
    ) -> timedelta | None:
        """The outcome is recorded, so the aggregator may go. Pods that never heard of the end are stopped."""
        running = {name: job for name, job in jobs.items() if not has_ended(job)}
        age = children.now - reporting.ended_at(status)
        if age > timedelta(seconds=self._defaults.linger_seconds) + _STRAGGLER_GRACE:
            for job in running.values():
                await children.stop_job(job)
        elif names.aggregator_name(children.federation) in running:
            link = self._link or await self._connect(children, await children.ensure_authority())
            await link.release()
        if running:
            return RESYNC
        await self.close()
        if (ttl := children.federation.spec.ttl_seconds_after_finished) is None:
            return None
        if age < timedelta(seconds=ttl):
            return timedelta(seconds=ttl) - age
        await children.delete_services()
        for job in jobs.values():
            await children.delete_job(job)
        return None

    async def _connect(self, children: Children, authority: Authority) -> Link:
        if self._link is None or self._link.authority != authority:
            await self.close()
            self._link = Link(network.aggregator_address(children.federation), authority, self._wake)
        return self._link


def _applied(federation: Federation, status: FederationStatus) -> Applied:
    digest = names.digest(json.loads(federation.to_json())["spec"])
    if status.applied and status.applied.digest == digest:
        return status.applied
    return Applied(generation=federation.metadata.generation, digest=digest)


def _is_ready(job: Object | None) -> bool:
    return bool(job and job.get("status", {}).get("ready"))
