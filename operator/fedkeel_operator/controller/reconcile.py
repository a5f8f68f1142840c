"""Reconciles one Federation: reads it, updates its children, writes its status and posts Events."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from datetime import datetime, timedelta

from fedkeel.pki.authority import Authority
from fedkeel.spec.fields import MAX_NAME_CHARS
from fedkeel.spec.loader import ManifestError, parse_federation
from fedkeel.spec.schema import KIND, Federation, FederationSpec, Metadata
from fedkeel.status.live import FINAL_PHASES
from fedkeel_operator.controller import edits, reporting
from fedkeel_operator.controller.api import Api, Refused
from fedkeel_operator.controller.blank_masking import refuse_blank_masking
from fedkeel_operator.controller.certificates import CertificateRenewer
from fedkeel_operator.controller.children import Children
from fedkeel_operator.controller.claims import apply_reclaim_policy, note_outcome
from fedkeel_operator.controller.consortia import Attendances, approvals
from fedkeel_operator.controller.consortia.lineup import Lineup, find_lineup, with_offer
from fedkeel_operator.controller.images import ImageAnnotator
from fedkeel_operator.controller.link import Link
from fedkeel_operator.controller.owned import NameTaken
from fedkeel_operator.controller.publishing import publish
from fedkeel_operator.controller.recovery import Assessment, Recovery, abandon_jobs_with_stranded_pods
from fedkeel_operator.controller.reporting import Finding
from fedkeel_operator.controller.states import has_ended, is_being_deleted, is_ready, site_of
from fedkeel_operator.controller.teardown import (
    delete_jobs_of_earlier_runs,
    delete_outdated_aggregator,
    delete_pods,
)
from fedkeel_operator.controller.workers import RESYNC
from fedkeel_operator.controller.workloads import WorkloadReconciler
from fedkeel_operator.manifests import claims, names, network
from fedkeel_operator.manifests.defaults import Defaults
from fedkeel_operator.manifests.names import Object
from fedkeel_operator.manifests.status import INVALID_SPEC, FederationStatus, Images, StorageStatus

_STRAGGLER_GRACE = timedelta(seconds=30)
"""A finished run's Jobs are stopped if they still run this long after `Defaults.linger_seconds`."""


class Reconciler:
    """Reconciles the Federation with this name, including a later one that reuses the name.

    One reconciliation is called a pass. What the reconciler remembers between passes only saves time:
    an operator that restarts finds all that it needs in the cluster.
    """

    def __init__(
        self,
        api: Api,
        defaults: Defaults,
        attendances: Attendances,
        namespace: str,
        name: str,
        wake: Callable[[], None],
        open_link: Callable[[str, Authority, Callable[[], None]], Link] = Link,
    ) -> None:
        self._api = api
        self._defaults = defaults
        self._attendances = attendances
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
        body = await self._read()
        if body is None:
            return None
        try:
            return await self._reconcile(body, now)
        except Refused:
            # Ignore the refusal if the Federation has gone, because writes are refused from then on.
            # A new Federation of the same name gets a pass of its own.
            current = await self._read()
            if current and current["metadata"]["uid"] == body["metadata"]["uid"]:
                raise
            return None

    async def _read(self) -> Object | None:
        """Return the Federation, or None if it has gone or is being deleted."""
        body = await self._api.get(KIND, self._namespace, self._name)
        if body is None or is_being_deleted(body):
            return None
        return body

    async def _reconcile(self, body: Object, now: datetime) -> timedelta | None:
        """Bring the children in line with `body`, publish the status, and return how soon to look again."""
        if claims.identity_of(body) != self._identity:
            # Forget the earlier run. Otherwise the new run could be given its outcome.
            await self.close()
            self._reset_for_run(claims.identity_of(body))
        generation = body["metadata"]["generation"]
        published_status = FederationStatus.model_validate(body.get("status", {}))
        try:
            refuse_blank_masking(body)
            federation = parse_federation(body)
        except ManifestError as error:
            next_pass = await self._keep_pods_going(body, published_status.run_id, now)
            await self._report_invalid_spec(body, published_status, error, now)
            return next_pass

        previous_status = edits.status_of_run(published_status, federation.spec.run_id)
        applied_spec = edits.applied_spec(federation, previous_status)
        # A finished run stays finished until an edit changes the run.
        is_over = applied_spec == previous_status.applied and previous_status.phase in FINAL_PHASES
        lineup = await find_lineup(self._api, federation, previous_status, self._attendances)
        # Children get the generation that last changed the run, so that editing a TTL restarts nothing.
        meta = federation.metadata.model_copy(update={"generation": applied_spec.generation})
        children = Children(self._api, lineup.federation.model_copy(update={"metadata": meta}), now)

        jobs = await children.jobs()
        if await delete_outdated_aggregator(children, jobs, lineup.note):
            await self.close()
            jobs = await children.jobs()
        await abandon_jobs_with_stranded_pods(children, list(jobs.values()))
        jobs = await delete_jobs_of_earlier_runs(children, jobs)
        if published_status.run_id != federation.spec.run_id:
            await children.delete_run_service(published_status.consortium)
        if self._reclaim_policy_generation != generation:
            await apply_reclaim_policy(self._api, federation)
            self._reclaim_policy_generation = generation

        # A run that has succeeded ignores `suspend`. A failed run obeys it, so that suspending and
        # resuming retries the run with the same spec.
        has_succeeded = is_over and previous_status.phase == "Succeeded"
        if federation.spec.suspend and not has_succeeded:
            await self._suspend(children, jobs, lineup)
            new_status = reporting.suspended(previous_status, generation, len(jobs), now)
            new_status = with_offer(new_status, lineup, is_active=False)
            await publish(self._api, body, published_status, new_status)
            return RESYNC if jobs else None

        findings: list[Finding] = []
        if is_over:
            new_status = reporting.observed_again(previous_status, generation)
        elif lineup.blocker:
            await self.close()
            await self._certificates.renew(children, jobs)
            findings = [lineup.blocker]
            new_status = reporting.next_status(previous_status, generation, None, lineup.blocker, now)
            new_status = with_offer(new_status, lineup, is_active=False)
        else:
            new_status, findings = await self._advance(previous_status, generation, children, jobs, lineup)
        new_status = new_status.model_copy(update={"applied": applied_spec})
        if _needs_outcome_noted(previous_status, new_status, is_over=is_over):
            await note_outcome(self._api, federation, new_status)
        await publish(self._api, body, published_status, new_status, findings)

        if new_status.phase in FINAL_PHASES:
            return await self._wind_down(children, jobs, new_status)
        return self._images.next_pass or RESYNC

    async def _report_invalid_spec(
        self, body: Object, published_status: FederationStatus, error: ManifestError, now: datetime
    ) -> None:
        blocker = Finding(INVALID_SPEC, str(error), stalls_run=True)
        generation = body["metadata"]["generation"]
        new_status = reporting.next_status(published_status, generation, None, blocker, now)
        new_status = with_offer(new_status, None, is_active=False)
        await publish(self._api, body, published_status, new_status, [blocker])

    async def _suspend(self, children: Children, jobs: dict[str, Object], lineup: Lineup) -> None:
        """Delete the run's Jobs and pods, and forget how many pods it has lost."""
        await self.close()
        self._recovery = Recovery()
        await delete_pods(children, list(jobs.values()))
        if lineup.place:
            # An offer needs the run's CA, and members may approve a run before it has ever started.
            # If the CA is refused, resuming the run reports that.
            with contextlib.suppress(Refused):
                await children.ensure_authority()

    async def _keep_pods_going(self, body: Object, run_id: str | None, now: datetime) -> timedelta | None:
        """Renew certificates while the spec is invalid, because the pods of the last valid spec train on.

        Only a consortium's aggregator is ended, because a revocation could no longer reach it.
        The spec cannot be parsed, so this builds a Federation with only the fields that name the children.
        """
        meta = Metadata.model_construct(
            name=self._name, namespace=self._namespace, uid=body["metadata"]["uid"]
        )
        spec = FederationSpec.model_construct(run_id=run_id)  # type: ignore[call-arg]
        bare = Federation.model_construct(metadata=meta, spec=spec)  # type: ignore[call-arg]
        children = Children(self._api, bare, now)
        # List the Jobs only if the name fits in a label. A Federation with a longer name has never had any.
        jobs: dict[str, Object] = {}
        if len(self._name) <= MAX_NAME_CHARS:
            jobs = await children.jobs()
        if await delete_outdated_aggregator(children, jobs, None):
            await self.close()
        await self._certificates.renew(children, jobs)
        if all(map(has_ended, jobs.values())):
            return None
        return RESYNC

    async def _advance(
        self,
        previous_status: FederationStatus,
        generation: int,
        children: Children,
        jobs: dict[str, Object],
        lineup: Lineup,
    ) -> tuple[FederationStatus, list[Finding]]:
        """Reconcile a run that has not ended. Return its next status, and the findings for its Events."""
        federation = children.federation
        authority = self._workloads.authority
        if authority and is_ready(jobs.get(names.aggregator_name(federation))):
            await self._connect(children, authority)
        aggregator_status = None
        if self._link:
            aggregator_status = self._link.status_for(federation.metadata.generation)
        is_ending = aggregator_status is not None and aggregator_status.phase in FINAL_PHASES
        await self._images.annotate(children, list(jobs.values()))

        jobs_to_assess = [] if is_ending else list(jobs.values())
        assessment = await self._recovery.assess(
            children, jobs_to_assess, previous_status.round, aggregator_status
        )
        if _replaces_aggregator(assessment, jobs):
            # Drop the old aggregator's link and status. A dead node closes no connection, so the link
            # would go on showing that status.
            await self.close()
            aggregator_status = None

        images = self._images_for(previous_status, cannot_pull=bool(assessment.cannot_pull))
        try:
            blocker = await self._workloads.reconcile(
                children,
                jobs,
                replace(self._defaults, images=images),
                previous_status.round,
                assessment,
                is_training=aggregator_status is not None and not is_ending,
            )
        except (Refused, NameTaken) as error:
            blocker = Finding(reporting.CHILD_REFUSED, str(error))
        await self._certificates.renew(children, jobs)
        blocker = blocker or self._certificates.blocker
        if not authority and self._workloads.authority:
            # Ask for another pass, to connect to the aggregator with the CA that this pass has just read.
            self._wake()

        minor_findings = [*assessment.recent_losses, *self._workloads.findings]
        job_findings = [*assessment.findings, *approvals.refusals(lineup.approvals or (), federation.spec)]
        delay = approvals.delay(lineup.approvals or (), aggregator_status)
        new_status = reporting.next_status(
            previous_status,
            generation,
            aggregator_status,
            blocker,
            children.now,
            job_findings,
            minor_findings,
            delay,
        )
        # A run whose aggregator is there goes on in spite of a blocker, so its members are still wanted.
        is_active = (blocker is None or _has_live_aggregator(jobs)) and new_status.phase not in FINAL_PHASES
        new_status = with_offer(new_status, lineup, is_active=is_active)
        findings = [blocker] if blocker else []
        findings += [*job_findings, *minor_findings]
        findings += reporting.missed_rounds(aggregator_status)
        findings += reporting.storage_wait(aggregator_status)
        return new_status.model_copy(update={"images": images, "storage": _storage(federation)}), findings

    def _images_for(self, status: FederationStatus, *, cannot_pull: bool) -> Images:
        """Return the default images that the run began with.

        A new run gets the chart's current defaults. So does a run that cannot pull an image and has not
        committed a round.
        """
        never_worked = cannot_pull and not status.round
        if status.images and not never_worked:
            return status.images
        return self._defaults.images

    async def _wind_down(
        self, children: Children, jobs: dict[str, Object], status: FederationStatus
    ) -> timedelta | None:
        """Clean up after a run whose outcome is in the status, and return how soon to look again.

        Tell the aggregator that it may exit, stop the Jobs that still run after a grace period, and apply
        the TTL.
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
        ttl = children.federation.spec.ttl_seconds_after_finished
        if ttl is None:
            return None
        if age < timedelta(seconds=ttl):
            return timedelta(seconds=ttl) - age
        await children.delete_services()
        await children.delete_run_service(status.consortium)
        await delete_pods(children, list(jobs.values()))
        return None

    async def _connect(self, children: Children, authority: Authority) -> Link:
        if self._link is None or self._link.authority != authority:
            await self.close()
            self._link = self._open_link(
                network.aggregator_address(children.federation), authority, self._wake
            )
        return self._link


def _needs_outcome_noted(
    previous_status: FederationStatus, new_status: FederationStatus, *, is_over: bool
) -> bool:
    """Say whether to write the outcome annotation: when the phase changes, and once after an upgrade.

    A run that ended under the first release has no such annotation. The sign of such a run is that its
    conditions change although it is over.
    """
    may_lack_outcome = is_over and new_status.conditions != previous_status.conditions
    return new_status.phase != previous_status.phase or may_lack_outcome


def _replaces_aggregator(assessment: Assessment, jobs: dict[str, Object]) -> bool:
    aggregator_jobs = [job for job in jobs.values() if not site_of(job)]
    return any(job["metadata"]["uid"] in assessment.to_replace for job in aggregator_jobs)


def _has_live_aggregator(jobs: dict[str, Object]) -> bool:
    return any(not (site_of(job) or has_ended(job) or is_being_deleted(job)) for job in jobs.values())


def _storage(federation: Federation) -> StorageStatus:
    if url := claims.results_url(federation):
        return StorageStatus(url=url)
    return StorageStatus(claim_name=claims.results_claim_name(federation))
