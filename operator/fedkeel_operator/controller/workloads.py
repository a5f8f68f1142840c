"""Brings the children of a Federation that is to run in line with its spec."""

from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from fedkeel.pki.authority import Authority
from fedkeel_operator.controller import reporting, states
from fedkeel_operator.controller.api import Refused
from fedkeel_operator.controller.certificates import ensure_certificate
from fedkeel_operator.controller.children import Children, NameTaken
from fedkeel_operator.controller.claims import find_origin, grow_results
from fedkeel_operator.controller.recovery import Verdicts
from fedkeel_operator.controller.reporting import Finding
from fedkeel_operator.manifests.defaults import Defaults
from fedkeel_operator.manifests.jobs import MANIFEST_ANNOTATION, PULL_ANNOTATION, Workload, workloads
from fedkeel_operator.manifests.names import Object
from fedkeel_operator.manifests.status import JOB_FAILED, job_failed

_FULL_CHECK = timedelta(seconds=15)
"""How long the children that are not watched, all but Jobs, go unchecked."""


@dataclass(frozen=True)
class _Checked:
    generation: int
    at: datetime
    authority: Authority
    origin: str
    pull_secrets: tuple[str, ...]
    too_small: Finding | None


class WorkloadReconciler:
    """Losing what it holds between passes costs only time."""

    def __init__(self) -> None:
        self._checked: _Checked | None = None

    @property
    def authority(self) -> Authority | None:
        return self._checked.authority if self._checked else None

    @property
    def findings(self) -> list[Finding]:
        """What is amiss, but holds nothing up."""
        return [self._checked.too_small] if self._checked and self._checked.too_small else []

    async def reconcile(
        self,
        children: Children,
        jobs: dict[str, Object],
        defaults: Defaults,
        round: int,
        verdicts: Verdicts,
        *,
        is_training: bool,
    ) -> Finding | None:
        federation, checked = children.federation, self._checked
        generation = federation.metadata.generation
        if not checked or checked.generation != generation or children.now - checked.at >= _FULL_CHECK:
            origin = await find_origin(children.api, federation, round)
            if isinstance(origin, Finding):
                return origin
            authority = await children.ensure_authority()
            await children.apply_network(defaults.isolation)
            if generation > 1 and not (checked and checked.generation == generation):
                await children.delete_services(only_unwanted=True)
            secrets = await children.existing_secrets(defaults.pull_secrets)
            too_small = await grow_results(children.api, federation)
            checked = self._checked = _Checked(
                generation, children.now, authority, origin, secrets, too_small
            )
        defaults, unwanted, troubles = replace(defaults, pull_secrets=checked.pull_secrets), dict(jobs), []
        for workload in workloads(federation, checked.authority, defaults, checked.origin):
            job = unwanted.pop(workload.job["metadata"]["name"], None)
            try:
                if job is None:
                    await ensure_certificate(children, checked.authority, workload.job)
                    await children.ensure_mounted(workload)
                troubles.append(await _reconcile_job(children, workload, job, verdicts, is_training))
                # Only now, so that a claim that is refused does not keep a Job that has to be replaced.
                if job and checked.at == children.now:
                    await children.ensure_mounted(workload)
            except (Refused, NameTaken) as error:
                who = reporting.who(workload.site).lower()
                troubles.append(Finding(reporting.CHILD_REFUSED, f"Cannot start {who}: {error}"))
        if checked.at == children.now:
            await children.keep_authority(checked.authority)
        for job in unwanted.values():
            if not states.is_going(job):
                await children.delete_kept_pods(like=job)
                await children.delete_job(job)
        return next(filter(None, troubles), None)


async def _reconcile_job(
    children: Children, workload: Workload, job: Object | None, verdicts: Verdicts, is_training: bool
) -> Finding | None:
    meta = workload.job["metadata"]
    if job is None:
        await children.create_job(workload)
        return None
    if states.is_going(job):
        return None
    uid = job["metadata"]["uid"]
    if (
        uid in verdicts.to_replace
        or (uid in verdicts.cannot_pull and _pulling(job) != _pulling(workload.job))
        or children.needs_replacing(job, workload, run_goes_on=is_training or workload.site is None)
    ):
        await children.vet_job(workload)
        last_pod = verdicts.to_replace.get(uid)
        if last_pod and states.has_failed(last_pod):
            await children.keep_pod(last_pod)
        await children.delete_job(job, keep_manifest=meta["annotations"].get(MANIFEST_ANNOTATION))
        if last_pod and states.is_live(last_pod):
            await children.abandon_job(job)
    elif states.holds(job, "Failed"):
        advice = f"see kubectl logs job/{meta['name']}, then delete the Job to try again"
        return Finding(JOB_FAILED, f"{job_failed(workload.site)}; {advice}")
    return None


def _pulling(job: Object) -> object:
    """From the annotation, because admission may have rewritten the template."""
    return job["metadata"].get("annotations", {}).get(PULL_ANNOTATION)
