"""One pass over one Federation: read it, reconcile its children, write its status once, then post Events."""

import json
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timedelta

from fedkeel.pki.authority import Authority
from fedkeel.spec.fields import MAX_NAME_CHARS
from fedkeel.spec.loader import ManifestError, parse_federation
from fedkeel.spec.schema import KIND, Federation, FederationSpec, Metadata
from fedkeel.status.live import FINAL_PHASES, WAITING_FOR_STORAGE
from fedkeel_operator.controller import reporting
from fedkeel_operator.controller.api import Api, Refused
from fedkeel_operator.controller.certificates import Certificates
from fedkeel_operator.controller.children import Children, NameTaken
from fedkeel_operator.controller.claims import apply_reclaim_policy, note_outcome
from fedkeel_operator.controller.images import ImageNotes
from fedkeel_operator.controller.link import Link
from fedkeel_operator.controller.publishing import publish
from fedkeel_operator.controller.recovery import Recovery, let_go_of_lost_pods
from fedkeel_operator.controller.reporting import Finding
from fedkeel_operator.controller.states import has_ended, is_going, is_ready, site_of
from fedkeel_operator.controller.workloads import WorkloadReconciler
from fedkeel_operator.manifests import claims, names, network
from fedkeel_operator.manifests.defaults import Defaults
from fedkeel_operator.manifests.jobs import RUN_ANNOTATION
from fedkeel_operator.manifests.names import Object
from fedkeel_operator.manifests.status import INVALID_SPEC, Applied, FederationStatus, StorageStatus

RESYNC = timedelta(seconds=10)
_STRAGGLER_GRACE = timedelta(seconds=30)


class Reconciler:
    """Losing what it holds between passes costs only time."""

    def __init__(
        self,
        api: Api,
        defaults: Defaults,
        namespace: str,
        name: str,
        wake: Callable[[], None],
        open_link: Callable[[str, Authority, Callable[[], None]], Link] = Link,
    ) -> None:
        self._api = api
        self._defaults = defaults
        self._namespace = namespace
        self._name = name
        self._wake = wake
        self._open_link = open_link
        self._link: Link | None = None
        self._begin("")

    def _begin(self, identity: str) -> None:
        self._identity, self._reclaimed_for = identity, 0
        self._workloads, self._recovery = WorkloadReconciler(), Recovery()
        self._certificates, self._image_notes = Certificates(), ImageNotes()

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
            if (current := await self._read()) and current["metadata"]["uid"] == body["metadata"]["uid"]:
                raise
            return None

    async def _read(self) -> Object | None:
        body = await self._api.get(KIND, self._namespace, self._name)
        return None if body is None or "deletionTimestamp" in body["metadata"] else body

    async def _pass_over(self, body: Object, now: datetime) -> timedelta | None:
        if claims.identity_of(body) != self._identity:
            # A new run of the same name must not be given the old one's outcome.
            await self.close()
            self._begin(claims.identity_of(body))
        generation = body["metadata"]["generation"]
        shown = FederationStatus.model_validate(body.get("status", {}))
        try:
            federation = parse_federation(body)
        except ManifestError as error:
            trouble = Finding(INVALID_SPEC, str(error))
            after = reporting.next_status(shown, generation, None, trouble, now)
            await publish(self._api, body, shown, after, [trouble])
            return await self._keep_pods_going(body, shown.run_id, now)
        run_id = federation.spec.run_id
        before = shown if shown.run_id == run_id else FederationStatus(run_id=run_id)
        applied = _applied(federation, before)
        is_over = applied == before.applied and before.phase in FINAL_PHASES
        # The children know only the generation that last changed the run.
        meta = federation.metadata.model_copy(update={"generation": applied.generation})
        children = Children(self._api, federation.model_copy(update={"metadata": meta}), now)
        jobs = await children.jobs()
        await let_go_of_lost_pods(children, list(jobs.values()))
        if earlier := [job for job in jobs.values() if _run_id_of(job) != run_id]:
            await _delete_pods(children, earlier)
            jobs = await children.jobs()
        if self._reclaimed_for != generation:
            await apply_reclaim_policy(self._api, federation)
            self._reclaimed_for = generation
        # Suspending a failed run, and then resuming it, is how to try again with the same spec.
        if federation.spec.suspend and not (is_over and before.phase == "Succeeded"):
            await self.close()
            self._recovery = Recovery()
            await _delete_pods(children, list(jobs.values()))
            await publish(self._api, body, shown, reporting.suspended(before, generation, len(jobs), now))
            return RESYNC if jobs else None
        findings: list[Finding] = []
        if is_over:
            after = reporting.observed_again(before, generation)
        else:
            after, findings = await self._advance(before, generation, children, jobs)
        after = after.model_copy(update={"applied": applied})
        # The first release noted no outcome, and its conditions change in the first pass after an upgrade.
        if after.phase != before.phase or (is_over and after.conditions != before.conditions):
            await note_outcome(self._api, federation, after)
        await publish(self._api, body, shown, after, findings)
        if after.phase in FINAL_PHASES:
            return await self._wind_down(children, jobs, after)
        return self._image_notes.next_pass or RESYNC

    async def _keep_pods_going(self, body: Object, run_id: str | None, now: datetime) -> timedelta | None:
        """Those of the last valid spec go on training."""
        meta = Metadata.model_construct(
            name=self._name, namespace=self._namespace, uid=body["metadata"]["uid"]
        )
        spec = FederationSpec.model_construct(run_id=run_id)  # type: ignore[call-arg]
        bare = Federation.model_construct(metadata=meta, spec=spec)  # type: ignore[call-arg]
        children = Children(self._api, bare, now)
        # A name that is too long for a label has never had pods.
        jobs = await children.jobs() if len(self._name) <= MAX_NAME_CHARS else {}
        await self._certificates.tend(children, jobs)
        return None if all(map(has_ended, jobs.values())) else RESYNC

    async def _advance(
        self, before: FederationStatus, generation: int, children: Children, jobs: dict[str, Object]
    ) -> tuple[FederationStatus, list[Finding]]:
        federation, listed = children.federation, list(jobs.values())
        if (authority := self._workloads.authority) and is_ready(jobs.get(names.aggregator_name(federation))):
            await self._connect(children, authority)
        seen = self._link.status_for(federation.metadata.generation) if self._link else None
        is_ending = seen is not None and seen.phase in FINAL_PHASES
        await self._image_notes.tend(children, listed)
        verdicts = await self._recovery.tend(children, [] if is_ending else listed, before.round, seen)
        if any(job["metadata"]["uid"] in verdicts.to_replace for job in listed if not site_of(job)):
            # A dead node closes no connection, so the link would keep the old aggregator's last word.
            await self.close()
            seen = None
        # The chart's images are pinned, unless they have been wrong from the start.
        is_pinned = before.round or not verdicts.cannot_pull
        images = before.images if before.images and is_pinned else self._defaults.images
        defaults = replace(self._defaults, images=images)
        try:
            trouble = await self._workloads.reconcile(
                children,
                jobs,
                defaults,
                before.round,
                verdicts,
                is_training=seen is not None and not is_ending,
            )
        except (Refused, NameTaken) as error:
            trouble = Finding(reporting.CHILD_REFUSED, str(error))
        await self._certificates.tend(children, jobs)
        trouble = trouble or self._certificates.trouble
        if not authority and self._workloads.authority:
            self._wake()
        others = [*verdicts.earlier, *self._workloads.findings]
        after = reporting.next_status(
            before, generation, seen, trouble, children.now, verdicts.findings, others
        )
        url = claims.results_url(federation)
        storage = StorageStatus(url=url, claim_name=None if url else claims.results_claim_name(federation))
        findings = [*filter(None, [trouble]), *verdicts.findings, *others, *reporting.missed_rounds(seen)]
        if seen and seen.reason == WAITING_FOR_STORAGE:
            findings.append(Finding(seen.reason, seen.message))
        return after.model_copy(update={"images": images, "storage": storage}), findings

    async def _wind_down(
        self, children: Children, jobs: dict[str, Object], status: FederationStatus
    ) -> timedelta | None:
        """The outcome is recorded, so the aggregator may go. Pods that never heard of the end are deleted."""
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
        await _delete_pods(children, list(jobs.values()))
        return None

    async def _connect(self, children: Children, authority: Authority) -> Link:
        if self._link is None or self._link.authority != authority:
            await self.close()
            self._link = self._open_link(
                network.aggregator_address(children.federation), authority, self._wake
            )
        return self._link


def _applied(federation: Federation, status: FederationStatus) -> Applied:
    digest = names.digest(json.loads(federation.to_json())["spec"])
    if status.applied and status.applied.digest == digest:
        return status.applied
    return Applied(generation=federation.metadata.generation, digest=digest)


def _run_id_of(job: Object) -> str | None:
    return job["metadata"].get("annotations", {}).get(RUN_ANNOTATION) or None


async def _delete_pods(children: Children, jobs: list[Object]) -> None:
    """Those of these Jobs, and those that were kept for their logs."""
    if not jobs or not all(map(is_going, jobs)):
        await children.delete_kept_pods()
    for job in jobs:
        await children.delete_job(job)
