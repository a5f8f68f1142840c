"""Brings the children of a Federation that is to run in line with its spec."""

from collections.abc import Collection
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from fedkeel.pki.authority import Authority
from fedkeel_operator.controller import custody, reporting
from fedkeel_operator.controller.api import Refused
from fedkeel_operator.controller.certificates import ensure_certificate
from fedkeel_operator.controller.children import Children, NameTaken, has_condition, waits_after_eviction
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


class Mender:
    """Losing what it holds between passes costs only time."""

    def __init__(self) -> None:
        self._checked: _Checked | None = None
        self._started_jobs: set[str] = set()

    @property
    def authority(self) -> Authority | None:
        return self._checked.authority if self._checked else None

    async def mend(
        self,
        children: Children,
        jobs: dict[str, Object],
        defaults: Defaults,
        round: int,
        *,
        is_training: bool,
        cannot_pull: Collection[str],
    ) -> Finding | None:
        """`cannot_pull` holds the UIDs of Jobs."""
        federation, checked = children.federation, self._checked
        generation = federation.metadata.generation
        if not checked or checked.generation != generation or children.now - checked.at >= _FULL_CHECK:
            origin = await custody.find_origin(children.api, federation, round)
            if isinstance(origin, Finding):
                return origin
            authority = await children.ensure_authority()
            await children.apply_network()
            if generation > 1 and not (checked and checked.generation == generation):
                await children.delete_services(only_unwanted=True)
            secrets = await children.existing_secrets(defaults.pull_secrets)
            checked = self._checked = _Checked(generation, children.now, authority, origin, secrets)
        defaults, unwanted, troubles = replace(defaults, pull_secrets=checked.pull_secrets), dict(jobs), []
        for workload in workloads(federation, checked.authority, defaults, checked.origin):
            job = unwanted.pop(workload.job["metadata"]["name"], None)
            try:
                if job is None:
                    await ensure_certificate(children, checked.authority, workload.job)
                    await children.ensure_mounted(workload)
                is_stuck = bool(job and job["metadata"]["uid"] in cannot_pull)
                troubles.append(await self._mend_job(children, workload, job, is_training, is_stuck))
                # Only now, so that a claim that is refused does not keep a Job that has to be replaced.
                if job and checked.at == children.now:
                    await children.ensure_mounted(workload)
            except (Refused, NameTaken) as error:
                who = reporting.who(workload.site).lower()
                troubles.append(Finding(reporting.CHILD_REFUSED, f"Cannot start {who}: {error}"))
        if checked.at == children.now:
            await children.keep_authority(checked.authority)
        for job in unwanted.values():
            await children.delete_job(job)
        return next(filter(None, troubles), None)

    async def _mend_job(
        self, children: Children, workload: Workload, job: Object | None, is_training: bool, cannot_pull: bool
    ) -> Finding | None:
        meta = workload.job["metadata"]
        if job is None:
            self._started_jobs.discard(meta["name"])
            await children.create_job(workload)
            return None
        if job.get("status", {}).get("active"):
            self._started_jobs.add(meta["name"])
        # The Job controller doubles its delay with every eviction, up to minutes. A new Job has no past.
        evicted = meta["name"] in self._started_jobs and waits_after_eviction(job)
        if (
            evicted
            or (cannot_pull and _pulling(job) != _pulling(workload.job))
            or children.needs_replacing(job, workload, run_goes_on=is_training or workload.site is None)
        ):
            await children.vet_job(workload)
            await children.delete_job(job, keep_manifest=meta["annotations"].get(MANIFEST_ANNOTATION))
        elif has_condition(job, "Failed"):
            advice = f"see kubectl logs job/{meta['name']}, then delete the Job to try again"
            return Finding(JOB_FAILED, f"{job_failed(workload.site)}; {advice}")
        return None


def _pulling(job: Object) -> object:
    """From the annotation, because admission may have rewritten the template."""
    return job["metadata"].get("annotations", {}).get(PULL_ANNOTATION)
