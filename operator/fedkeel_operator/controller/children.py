"""Brings a Federation's children in line with what the manifests want."""

import logging
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

from fedkeel.pki.authority import Authority
from fedkeel.spec.schema import KIND, Federation
from fedkeel_operator.controller.api import Api, Refused
from fedkeel_operator.controller.states import created_at, has_ended, has_failed, is_going, is_queued, site_of
from fedkeel_operator.manifests import claims, names, network, secrets
from fedkeel_operator.manifests.defaults import Isolation
from fedkeel_operator.manifests.jobs import (
    GENERATION_ANNOTATION,
    INPUTS_ANNOTATION,
    MANIFEST_ANNOTATION,
    RUN_ANNOTATION,
    Workload,
    keeps_state_in_its_pod,
)
from fedkeel_operator.manifests.names import Object

log = logging.getLogger(__name__)

_JOB_FINALIZER = "batch.kubernetes.io/job-tracking"
OUTCOME_DELAY = timedelta(seconds=10)
"""By this long after a Job completes, the outcome that ended it has reached the operator."""


class NameTaken(Exception):
    """An object that this Federation does not own has the name of one of its children."""


@dataclass(frozen=True)
class Children:
    api: Api
    federation: Federation
    now: datetime

    async def jobs(self) -> dict[str, Object]:
        meta = self.federation.metadata
        found = await self.api.find("Job", meta.namespace, f"{names.FEDERATION_LABEL}={meta.name}")
        return {job["metadata"]["name"]: job for job in found if names.is_owned(job, self.federation)}

    async def pods(self, *selectors: str) -> list[Object]:
        meta = self.federation.metadata
        selector = ",".join((f"{names.FEDERATION_LABEL}={meta.name}", *selectors))
        return await self.api.find("Pod", meta.namespace, selector)

    async def authority(self) -> Authority | None:
        name = secrets.authority_secret_name(self.federation)
        found = await self.api.get("Secret", self.federation.metadata.namespace, name)
        return secrets.read_authority(found) if found else None

    async def ensure_authority(self) -> Authority:
        federation, namespace = self.federation, self.federation.metadata.namespace
        if own := await self.authority():
            return own
        results = await self._results() if federation.spec.storage.existing_claim else None
        # A copy of this Federation's own CA is not taken: deleting the Secret is how to replace that.
        is_continued = results and claims.last_user(results) != claims.identity(federation)
        kept = (
            await self.api.get("Secret", namespace, secrets.kept_authority_name(results))
            if results and is_continued
            else None
        )
        authority = secrets.read_authority(kept) if kept else Authority.create(self.now)
        return secrets.read_authority(await self.api.create(secrets.authority_secret(federation, authority)))

    async def keep_authority(self, authority: Authority) -> None:
        federation = self.federation
        if any(entry.external for entry in federation.spec.collaborators) and (
            results := await self._results()
        ):
            wanted = secrets.kept_authority_secret(federation, authority, results)
            await self._ensure("Secret", wanted["metadata"]["name"], wanted.copy)

    async def apply_network(self, isolation: Isolation) -> None:
        federation = self.federation
        policies = network.network_policies(federation, isolation)
        for wanted in filter(
            None, (*policies, network.service(federation), network.external_service(federation))
        ):
            kind, meta = wanted["kind"], wanted["metadata"]
            found = await self.api.get(kind, meta["namespace"], meta["name"])
            is_ours = bool(found and names.is_owned(found, federation))
            if wanted in policies and isolation == "none":
                if is_ours:
                    await self.api.delete(kind, meta["namespace"], meta["name"])
            elif found and not is_ours:
                raise NameTaken(_taken(kind, meta["name"]))
            elif not _contains(found, wanted):
                await self.api.apply(wanted)

    async def delete_services(self, *, only_unwanted: bool = False) -> None:
        federation, namespace = self.federation, self.federation.metadata.namespace
        doomed = [] if only_unwanted else [names.aggregator_name(federation)]
        if not (only_unwanted and federation.spec.aggregator.service):
            doomed.append(network.external_service_name(federation))
        for name in doomed:
            found = await self.api.get("Service", namespace, name)
            if found and names.is_owned(found, federation):
                await self.api.delete("Service", namespace, name)

    async def existing_secrets(self, candidates: Iterable[str]) -> tuple[str, ...]:
        """A pod that names any pull secret gets none from its ServiceAccount, so none may be missing."""
        namespace = self.federation.metadata.namespace
        return tuple([name for name in candidates if await self.api.get("Secret", namespace, name)])

    async def ensure_mounted(self, workload: Workload) -> None:
        federation = self.federation
        for wanted in workload.mounted:
            kind, meta = wanted["kind"], wanted["metadata"]
            found = await self._ensure(kind, meta["name"], wanted.copy)
            # A claim that is taken over gets the labels by which it is found once its Federation is gone.
            marks = {"annotations": meta.get("annotations", {}), "labels": meta["labels"]}
            # It must not go with the Federation that had it before, either.
            owners = found["metadata"].get("ownerReferences", [])
            kept = [o for o in owners if o["kind"] != KIND or o["uid"] == federation.metadata.uid]
            if kept != owners:
                marks["ownerReferences"] = kept
            if marks["annotations"] and not _contains(found["metadata"], marks):
                await self.api.patch(kind, meta["namespace"], meta["name"], {"metadata": marks})

    async def vet_job(self, workload: Workload) -> None:
        """Raise Refused if the Job is malformed, so that a typo does not stop the one that works."""
        meta = workload.job["metadata"] | {"name": names.child_name(self.federation, "dry-run")}
        try:
            await self.api.create(workload.job | {"metadata": meta}, dry_run=True)
        except Refused as error:
            # Another refusal, such as a quota's, may end once the old Job has gone.
            if error.code in (400, 422):
                raise

    async def create_job(self, workload: Workload) -> None:
        try:
            await self.api.create(workload.job)
        except Refused as error:
            if error.code == 409:
                raise NameTaken(_taken("Job", workload.job["metadata"]["name"])) from None
            raise

    async def delete_job(self, job: Object, keep_manifest: str | None = None) -> None:
        """It stays until its pods have gone, so its replacement never runs beside them."""
        meta = job["metadata"]
        if not is_going(job):
            manifest = meta.get("annotations", {}).get(MANIFEST_ANNOTATION)
            if manifest not in (None, keep_manifest):
                await self.api.delete("ConfigMap", meta["namespace"], manifest)
            await self.api.delete("Job", meta["namespace"], meta["name"], after_its_pods=True)

    async def stop_job(self, job: Object) -> None:
        """Delete it, and keep the last pod that failed. A queue would undo a mere suspension."""
        if not is_going(job):
            own = await self.pods(f"batch.kubernetes.io/controller-uid={job['metadata']['uid']}")
            if failed := list(filter(has_failed, own)):
                await self.keep_pod(max(failed, key=created_at))
            await self.delete_job(job)

    async def abandon_job(self, job: Object) -> None:
        """For one whose pod is lost. Should that still run, the store and the aggregator fence it off."""
        await self.api.delete("Job", job["metadata"]["namespace"], job["metadata"]["name"])

    async def keep_pod(self, pod: Object) -> None:
        """Take a failed pod from its Job, in place of the last that was kept for the same site."""
        await self.delete_kept_pods(like=pod)
        marks = {
            "ownerReferences": names.metadata(self.federation, "")["ownerReferences"],
            "labels": {names.KEPT_LABEL: "true"},
            # The Job controller removes its finalizer only from pods that are a Job's, or nobody's.
            "finalizers": [name for name in pod["metadata"].get("finalizers", ()) if name != _JOB_FINALIZER],
        }
        await self.patch_pod(pod, {"metadata": marks})

    async def delete_kept_pods(self, like: Object | None = None) -> None:
        """All, or those of the site that a Job or a pod belongs to."""
        for pod in await self.pods(names.KEPT_LABEL):
            if names.is_owned(pod, self.federation) and (like is None or site_of(pod) == site_of(like)):
                await self.api.delete("Pod", pod["metadata"]["namespace"], pod["metadata"]["name"])

    async def patch_pod(self, pod: Object, changes: Object) -> None:
        """The pod may have gone, and a policy that forbids this must not stop the run."""
        meta = pod["metadata"]
        try:
            await self.api.patch("Pod", meta["namespace"], meta["name"], changes)
        except Refused as error:
            if error.code != 404:
                log.warning("Cannot change the pod %s/%s: %s", meta["namespace"], meta["name"], error)

    def needs_replacing(self, job: Object, workload: Workload, *, run_goes_on: bool) -> bool:
        """A Job cannot be edited or run again, so it is replaced for either."""
        found, wanted = job["metadata"].get("annotations", {}), workload.job["metadata"]["annotations"]
        if found.get(INPUTS_ANNOTATION) != wanted[INPUTS_ANNOTATION]:
            return True
        # `stateStorage` has been added. It is not among the inputs, or an upgrade would replace Jobs.
        if keeps_state_in_its_pod(job) and not keeps_state_in_its_pod(workload.job):
            return True
        # The first release ended a Job by suspending it.
        was_stopped = is_queued(job) and RUN_ANNOTATION not in found
        if (has_ended(job) or was_stopped) and found.get(GENERATION_ANNOTATION) != wanted[
            GENERATION_ANNOTATION
        ]:
            return True
        # A site can be told to stop by the aggregator of the generation before.
        completed = job.get("status", {}).get("completionTime")
        return bool(
            run_goes_on and completed and self.now - datetime.fromisoformat(completed) > OUTCOME_DELAY
        )

    async def _results(self) -> Object | None:
        """The claim. A run at a URL cannot be continued by another Federation."""
        federation, kind = self.federation, "PersistentVolumeClaim"
        if federation.spec.storage.url:
            return None
        return await self.api.get(kind, federation.metadata.namespace, claims.results_claim_name(federation))

    async def _ensure(self, kind: str, name: str, build: Callable[[], Object]) -> Object:
        return await self.api.get(kind, self.federation.metadata.namespace, name) or await self.api.create(
            build()
        )


def _contains(found: object, wanted: object) -> bool:
    """Whether all that is wanted is there. The API server and others add fields of their own."""
    if isinstance(wanted, dict):
        return isinstance(found, dict) and all(_contains(found.get(k), v) for k, v in wanted.items())
    if isinstance(wanted, list):
        return isinstance(found, list) and len(found) == len(wanted) and all(map(_contains, found, wanted))
    return found == wanted


def _taken(kind: str, name: str) -> str:
    return f"a {kind} named {name} exists and is not this Federation's; delete it, or use another name"
