"""Makes a pass over one Federation: reads it, reconciles its children, writes its status, posts Events."""

import json
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timedelta

from fedkeel.pki.authority import Authority
from fedkeel.spec.fields import MAX_NAME_CHARS
from fedkeel.spec.loader import ManifestError, parse_federation
from fedkeel.spec.schema import KIND, Federation, FederationSpec, Metadata
from fedkeel.status.live import FINAL_PHASES
from fedkeel_operator.controller import reporting
from fedkeel_operator.controller.api import Api, Refused
from fedkeel_operator.controller.certificates import CertificateRenewer
from fedkeel_operator.controller.children import Children, NameTaken
from fedkeel_operator.controller.claims import apply_reclaim_policy, note_outcome
from fedkeel_operator.controller.images import ImageAnnotator
from fedkeel_operator.controller.link import Link
from fedkeel_operator.controller.publishing import publish
from fedkeel_operator.controller.recovery import Recovery, abandon_jobs_with_stranded_pods
from fedkeel_operator.controller.reporting import Finding
from fedkeel_operator.controller.states import has_ended, is_being_deleted, is_ready, site_of
from fedkeel_operator.controller.workloads import WorkloadReconciler
from fedkeel_operator.manifests import claims, names, network
from fedkeel_operator.manifests.defaults import Defaults
from fedkeel_operator.manifests.jobs import RUN_ANNOTATION
from fedkeel_operator.manifests.names import Object
from fedkeel_operator.manifests.status import INVALID_SPEC, Applied, FederationStatus, Images, StorageStatus

RESYNC = timedelta(seconds=10)
"""The longest time between two passes over a Federation that has pods."""
_STRAGGLER_GRACE = timedelta(seconds=30)
"""How long a finished run's pods may outlast the aggregator's linger time before they are deleted."""


class Reconciler:
    """Makes the passes over the Federation of one name.

    What it remembers between passes only saves time. An operator that restarts finds the rest in the cluster.
    """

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
        self._reset_for_run("")

    def _reset_for_run(self, identity: str) -> None:
        self._identity = identity
        self._reclaim_policy_generation = 0
        self._workloads = WorkloadReconciler()
        self._recovery = Recovery()
        self._certificates = CertificateRenewer()
        self._images = ImageAnnotator()

    async def close(self) -> None:
        """Close the connection to the aggregator. A later pass may open another."""
        link = self._link
        self._link = None
        if link:
            await link.close()

    async def reconcile(self, now: datetime) -> timedelta | None:
        """Make one pass. Return how soon another is needed even if nothing changes, or None if none is."""
        if (body := await self._read()) is None:
            return None
        try:
            return await self._pass_over(body, now)
        except Refused:
            # Writes are refused once the Federation has gone. A new one of its name gets a pass of its own.
            current = await self._read()
            if current and current["metadata"]["uid"] == body["metadata"]["uid"]:
                raise
            return None

    async def _read(self) -> Object | None:
        body = await self._api.get(KIND, self._namespace, self._name)
        return None if body is None or "deletionTimestamp" in body["metadata"] else body

    async def _pass_over(self, body: Object, now: datetime) -> timedelta | None:
        if claims.identity_of(body) != self._identity:
            # A new run of the same name must not be given the old one's outcome.
            await self.close()
            self._reset_for_run(claims.identity_of(body))
        generation = body["metadata"]["generation"]
        shown = FederationStatus.model_validate(body.get("status", {}))
        try:
            federation = parse_federation(body)
        except ManifestError as error:
            trouble = Finding(INVALID_SPEC, str(error), stalls_run=True)
            after = reporting.next_status(shown, generation, None, trouble, now)
            await publish(self._api, body, shown, after, [trouble])
            return await self._keep_pods_going(body, shown.run_id, now)
        run_id = federation.spec.run_id
        before = shown if shown.run_id == run_id else FederationStatus(run_id=run_id)
        applied = _applied(federation, before)
        is_over = applied == before.applied and before.phase in FINAL_PHASES
        # Children get the generation that last changed the run, so that editing a TTL restarts nothing.
        meta = federation.metadata.model_copy(update={"generation": applied.generation})
        children = Children(self._api, federation.model_copy(update={"metadata": meta}), now)
        jobs = await children.jobs()
        await abandon_jobs_with_stranded_pods(children, list(jobs.values()))
        if earlier := [job for job in jobs.values() if _run_id_of(job) != run_id]:
            await _delete_pods(children, earlier)
            jobs = await children.jobs()
        if self._reclaim_policy_generation != generation:
            await apply_reclaim_policy(self._api, federation)
            self._reclaim_policy_generation = generation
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
        # A run that ended under the first release has no outcome annotation. Its conditions change in
        # the first pass after an upgrade, and it gets the annotation then.
        may_lack_outcome = is_over and after.conditions != before.conditions
        if after.phase != before.phase or may_lack_outcome:
            await note_outcome(self._api, federation, after)
        await publish(self._api, body, shown, after, findings)
        if after.phase in FINAL_PHASES:
            return await self._wind_down(children, jobs, after)
        return self._images.next_pass or RESYNC

    async def _keep_pods_going(self, body: Object, run_id: str | None, now: datetime) -> timedelta | None:
        """Renew certificates while the spec is invalid, because the pods of the last valid spec train on.

        The spec cannot be parsed, so this builds a Federation with only the fields that name the children.
        """
        meta = Metadata.model_construct(
            name=self._name, namespace=self._namespace, uid=body["metadata"]["uid"]
        )
        spec = FederationSpec.model_construct(run_id=run_id)  # type: ignore[call-arg]
        bare = Federation.model_construct(metadata=meta, spec=spec)  # type: ignore[call-arg]
        children = Children(self._api, bare, now)
        # A name that is too long for a label has never had pods.
        jobs = await children.jobs() if len(self._name) <= MAX_NAME_CHARS else {}
        await self._certificates.renew(children, jobs)
        return None if all(map(has_ended, jobs.values())) else RESYNC

    async def _advance(
        self, before: FederationStatus, generation: int, children: Children, jobs: dict[str, Object]
    ) -> tuple[FederationStatus, list[Finding]]:
        """Reconcile a run that has not ended. Return its next status, and the findings for its Events."""
        federation = children.federation
        authority = self._workloads.authority
        if authority and is_ready(jobs.get(names.aggregator_name(federation))):
            await self._connect(children, authority)
        seen = self._link.status_for(federation.metadata.generation) if self._link else None
        is_ending = seen is not None and seen.phase in FINAL_PHASES
        await self._images.annotate(children, list(jobs.values()))

        jobs_to_assess = [] if is_ending else list(jobs.values())
        assessment = await self._recovery.assess(children, jobs_to_assess, before.round, seen)
        if any(job["metadata"]["uid"] in assessment.to_replace for job in jobs.values() if not site_of(job)):
            # The aggregator is being replaced. A dead node closes no connection, so the link would go on
            # showing the old aggregator's last status.
            await self.close()
            seen = None

        images = self._images_for(before, cannot_pull=bool(assessment.cannot_pull))
        try:
            trouble = await self._workloads.reconcile(
                children,
                jobs,
                replace(self._defaults, images=images),
                before.round,
                assessment,
                is_training=seen is not None and not is_ending,
            )
        except (Refused, NameTaken) as error:
            trouble = Finding(reporting.CHILD_REFUSED, str(error))
        await self._certificates.renew(children, jobs)
        trouble = trouble or self._certificates.trouble
        if not authority and self._workloads.authority:
            # Connecting to the aggregator needs the CA, which this pass has only just read.
            self._wake()

        others = [*assessment.recent_losses, *self._workloads.findings]
        after = reporting.next_status(
            before, generation, seen, trouble, children.now, assessment.findings, others
        )
        findings = [trouble] if trouble else []
        findings += [*assessment.findings, *others, *reporting.missed_rounds(seen)]
        findings += reporting.storage_wait(seen)
        return after.model_copy(update={"images": images, "storage": _storage(federation)}), findings

    def _images_for(self, status: FederationStatus, *, cannot_pull: bool) -> Images:
        """Return the default images that the run began with, or the chart's if those have never worked."""
        never_worked = cannot_pull and not status.round
        if status.images and not never_worked:
            return status.images
        return self._defaults.images

    async def _wind_down(
        self, children: Children, jobs: dict[str, Object], status: FederationStatus
    ) -> timedelta | None:
        """Clean up after a run whose outcome is in the status, and return how soon to look again.

        It releases the aggregator, deletes pods that never heard of the end, and applies the TTL.
        """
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
    """Return the last generation that changed the run, with a digest of the fields that count as a change."""
    digest = names.digest(json.loads(federation.to_json())["spec"])
    if status.applied and status.applied.digest == digest:
        return status.applied
    return Applied(generation=federation.metadata.generation, digest=digest)


def _storage(federation: Federation) -> StorageStatus:
    if url := claims.results_url(federation):
        return StorageStatus(url=url)
    return StorageStatus(claim_name=claims.results_claim_name(federation))


def _run_id_of(job: Object) -> str | None:
    return job["metadata"].get("annotations", {}).get(RUN_ANNOTATION) or None


async def _delete_pods(children: Children, jobs: list[Object]) -> None:
    """Delete these Jobs with their pods, and the pods that were kept for their logs."""
    if not jobs or not all(map(is_being_deleted, jobs)):
        await children.delete_kept_pods()
    for job in jobs:
        await children.delete_job(job)
