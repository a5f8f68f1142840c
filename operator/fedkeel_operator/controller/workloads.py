"""Creates and replaces the Jobs of a Federation that should be running, and all that those Jobs need."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from fedkeel.pki.authority import Authority
from fedkeel_operator.controller import reporting, states
from fedkeel_operator.controller.api import Refused
from fedkeel_operator.controller.certificates import ensure_certificate
from fedkeel_operator.controller.children import Children
from fedkeel_operator.controller.claims import find_origin, grow_results
from fedkeel_operator.controller.owned import NameTaken
from fedkeel_operator.controller.recovery import Assessment
from fedkeel_operator.controller.reporting import Finding
from fedkeel_operator.manifests.defaults import Defaults
from fedkeel_operator.manifests.jobs import PULL_ANNOTATION, Workload, workloads
from fedkeel_operator.manifests.names import Object
from fedkeel_operator.manifests.status import JOB_FAILED, job_failed

_FULL_CHECK_INTERVAL = timedelta(seconds=15)
"""How often the children other than Jobs are checked. The operator watches only the Jobs."""


@dataclass(frozen=True)
class _FullCheck:
    """What the last check of the children other than Jobs found."""

    generation: int
    at: datetime
    authority: Authority
    origin: str
    pull_secrets: tuple[str, ...]
    claim_not_grown: Finding | None


class WorkloadReconciler:
    """Brings one run's Jobs, claims, Secrets and network objects in line with its spec.

    It remembers only its last full check, so an operator that restarts simply checks again.
    """

    def __init__(self) -> None:
        self._last_check: _FullCheck | None = None

    @property
    def authority(self) -> Authority | None:
        """The run's CA, or None before the first full check."""
        return self._last_check.authority if self._last_check else None

    @property
    def findings(self) -> list[Finding]:
        """The problems that degrade the run but do not block it."""
        if self._last_check and self._last_check.claim_not_grown:
            return [self._last_check.claim_not_grown]
        return []

    async def reconcile(
        self,
        children: Children,
        jobs: dict[str, Object],
        defaults: Defaults,
        round: int,
        assessment: Assessment,
        *,
        is_training: bool,
    ) -> Finding | None:
        """Create, replace and delete Jobs. Return the first problem that keeps one from running."""
        check = await self._full_check(children, defaults, round)
        if isinstance(check, Finding):
            return check
        is_fresh = check.at == children.now
        defaults = replace(defaults, pull_secrets=check.pull_secrets)
        unwanted = dict(jobs)
        blockers = []
        for workload in workloads(children.federation, check.authority, defaults, check.origin):
            job = unwanted.pop(workload.job["metadata"]["name"], None)
            role = states.role_of(workload.job)
            try:
                if role.site and role.is_other_pods and (job is None or is_fresh):
                    await children.apply_site_network(role.site, defaults.isolation)
                if job is None:
                    await _start(children, check.authority, workload)
                    continue
                if blocker := await _reconcile_job(children, workload, job, assessment, is_training):
                    blockers.append(blocker)
                # Check what the Job mounts last, so that a refused claim cannot block the Job's replacement.
                if is_fresh:
                    await children.ensure_mounted(workload)
            except (Refused, NameTaken) as error:
                who = reporting.who(workload.site).lower()
                blockers.append(Finding(reporting.CHILD_REFUSED, f"Cannot start {who}: {error}"))
        if is_fresh:
            await children.keep_authority(check.authority)
        for job in unwanted.values():
            if not states.is_being_deleted(job):
                await children.delete_kept_pods(like=job)
            await children.delete_job(job)
        return blockers[0] if blockers else None

    async def _full_check(self, children: Children, defaults: Defaults, round: int) -> _FullCheck | Finding:
        """Check the results claim, the CA and the network, or return the last check if it is recent."""
        federation = children.federation
        generation = federation.metadata.generation
        last = self._last_check
        is_new_generation = last is None or last.generation != generation
        if last and not is_new_generation and children.now - last.at < _FULL_CHECK_INTERVAL:
            return last
        origin = await find_origin(children.api, federation, round)
        if isinstance(origin, Finding):
            return origin
        authority = await children.ensure_authority()
        await children.apply_network(defaults.isolation)
        await children.apply_run_service(origin)
        may_have_been_edited = is_new_generation and generation > 1
        if may_have_been_edited and not federation.spec.aggregator.service:
            await children.delete_external_service()
        pull_secrets = await children.existing_secrets(defaults.pull_secrets)
        not_grown = await grow_results(children.api, federation)
        self._last_check = _FullCheck(generation, children.now, authority, origin, pull_secrets, not_grown)
        return self._last_check


async def _start(children: Children, authority: Authority, workload: Workload) -> None:
    await ensure_certificate(children, authority, workload.job)
    await children.ensure_mounted(workload)
    await children.create_job(workload)


async def _reconcile_job(
    children: Children, workload: Workload, job: Object, assessment: Assessment, is_training: bool
) -> Finding | None:
    """Delete a Job that has to be replaced, or report one that has failed."""
    if states.is_being_deleted(job):
        return None
    uid = job["metadata"]["uid"]
    is_aggregator = workload.site is None
    has_new_image = uid in assessment.cannot_pull and _pull_digest(job) != _pull_digest(workload.job)
    run_goes_on = is_training or is_aggregator
    if (
        uid in assessment.to_replace
        or has_new_image
        or children.needs_replacing(job, workload, run_goes_on=run_goes_on)
    ):
        await _delete_for_replacement(children, workload, job, assessment.to_replace.get(uid))
    elif states.holds(job, "Failed"):
        advice = f"see kubectl logs job/{job['metadata']['name']}, then delete the Job to try again"
        # Only the aggregator's failure stalls the run, because a run may still end without one of its sites.
        return Finding(JOB_FAILED, f"{job_failed(workload.site)}; {advice}", stalls_run=is_aggregator)
    return None


async def _delete_for_replacement(
    children: Children, workload: Workload, job: Object, last_pod: Object | None
) -> None:
    """Delete a Job if its replacement is valid. A later pass creates the replacement."""
    await children.validate_job(workload)
    if last_pod and states.has_failed(last_pod):
        await children.keep_pod(last_pod)
    await children.delete_job(job, replacement=workload)
    if last_pod and states.is_live(last_pod):
        await children.abandon_job(job)


def _pull_digest(job: Object) -> object:
    """Return the digest of the image and pull secrets that the operator gave the Job.

    It is read from an annotation, because a webhook may have edited the Job's template.
    """
    return job["metadata"].get("annotations", {}).get(PULL_ANNOTATION)
