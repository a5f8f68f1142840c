"""Reads, creates and deletes a Federation's children: the objects that the operator makes for it."""

import logging
from collections.abc import Iterable
from dataclasses import dataclass
from datetime import datetime, timedelta

from fedkeel.consortium.names import run_service
from fedkeel.pki.authority import Authority
from fedkeel.spec.schema import KIND, Federation
from fedkeel_operator.controller.api import Api, Refused
from fedkeel_operator.controller.owned import NameTaken, apply_owned, contains, delete_owned
from fedkeel_operator.controller.states import (
    created_at,
    has_ended,
    has_failed,
    is_being_deleted,
    is_queued,
    role_of,
)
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
from fedkeel_operator.manifests.status import ConsortiumRun

log = logging.getLogger(__name__)

_JOB_FINALIZER = "batch.kubernetes.io/job-tracking"
OUTCOME_DELAY = timedelta(seconds=10)
"""If a pod exits because the run has ended, the operator receives the final status within this time."""


@dataclass(frozen=True)
class Children:
    """Access to one Federation's children during one pass. `now` is the time of that pass."""

    api: Api
    federation: Federation
    now: datetime

    async def jobs(self) -> dict[str, Object]:
        """Return the Jobs that the Federation owns, by name."""
        meta = self.federation.metadata
        found = await self.api.find("Job", meta.namespace, f"{names.FEDERATION_LABEL}={meta.name}")
        return {job["metadata"]["name"]: job for job in found if names.is_owned(job, self.federation)}

    async def pods(self, *selectors: str) -> list[Object]:
        meta = self.federation.metadata
        selector = ",".join((f"{names.FEDERATION_LABEL}={meta.name}", *selectors))
        return await self.api.find("Pod", meta.namespace, selector)

    async def authority(self) -> Authority | None:
        found = await self._get("Secret", secrets.authority_secret_name(self.federation))
        return secrets.read_authority(found) if found else None

    async def ensure_authority(self) -> Authority:
        """Return the run's CA. If it has none, store the inherited one or a new one."""
        if own := await self.authority():
            return own
        authority = await self._inherited_authority() or Authority.create(self.now)
        secret = await self.api.create(secrets.authority_secret(self.federation, authority))
        return secrets.read_authority(secret)

    async def keep_authority(self, authority: Authority) -> None:
        """Store a copy of the CA with the results claim, if the run has external sites."""
        if not any(entry.external for entry in self.federation.spec.collaborators):
            return
        if results := await self._results_claim():
            await self._get_or_create(secrets.kept_authority_secret(self.federation, authority, results))

    async def apply_network(self, isolation: Isolation) -> None:
        """Apply the NetworkPolicies and the Services. With no isolation, delete the policies instead."""
        for policy in network.network_policies(self.federation, isolation):
            await self._apply_policy(policy, isolation)
        await apply_owned(self.api, network.service(self.federation))
        if external := network.external_service(self.federation):
            await apply_owned(self.api, external)

    async def apply_run_service(self, origin: str) -> None:
        """Apply the Service by which a consortium's gateway reaches the aggregator, if there is a gateway.

        Its name follows from the run's ID. So a Federation that continues a run takes it from the last one.
        """
        wanted = network.run_service(self.federation, origin)
        if wanted and not contains(await self._get("Service", wanted["metadata"]["name"]), wanted):
            await self.api.apply(wanted)

    async def delete_run_service(self, place: ConsortiumRun | None) -> None:
        if place:
            await self._delete_if_owned("Service", run_service(place.name, place.run))

    async def apply_site_network(self, site: str, isolation: Isolation) -> None:
        """Apply the NetworkPolicy and the Service of a site that has several pods."""
        await self._apply_policy(network.site_policy(self.federation, site, isolation), isolation)
        await apply_owned(self.api, network.first_pod_service(self.federation, site))

    async def delete_services(self) -> None:
        await self._delete_if_owned("Service", names.aggregator_name(self.federation))
        await self.delete_external_service()

    async def delete_external_service(self) -> None:
        await self._delete_if_owned("Service", network.external_service_name(self.federation))

    async def existing_secrets(self, candidates: Iterable[str]) -> tuple[str, ...]:
        """Return those of the pull secrets that exist in the Federation's namespace.

        A pod must not name a missing pull secret, because naming any turns off those of its ServiceAccount.
        """
        namespace = self.federation.metadata.namespace
        return tuple([name for name in candidates if await self.api.get("Secret", namespace, name)])

    async def ensure_mounted(self, workload: Workload) -> None:
        """Create the claims and ConfigMaps that a Job needs, and adopt those that exist already."""
        for wanted in workload.mounted:
            found = await self._get_or_create(wanted)
            # Adopt only the objects that can outlive a Federation. Those are the ones with annotations.
            if wanted["metadata"].get("annotations"):
                await self._adopt(found, wanted)

    async def validate_job(self, workload: Workload) -> None:
        """Raise Refused if a dry run finds the Job malformed, so that a typo cannot stop the working Job."""
        meta = workload.job["metadata"] | {"name": names.child_name(self.federation, "dry-run")}
        try:
            await self.api.create(workload.job | {"metadata": meta}, dry_run=True)
        except Refused as error:
            # Ignore other refusals, such as a quota's, because they may end once the old Job has gone.
            if error.code in (400, 422):
                raise

    async def create_job(self, workload: Workload) -> None:
        try:
            await self.api.create(workload.job)
        except Refused as error:
            if error.code == 409:
                raise NameTaken(workload.job) from None
            raise

    async def delete_job(self, job: Object, replacement: Workload | None = None) -> None:
        """Delete a Job, and the objects that serve only it and that its replacement does not need.

        The Job stays until its pods have gone, so its replacement never runs beside them.
        """
        meta = job["metadata"]
        # This comes first, because the Job may have been deleted for a replacement that is no longer wanted.
        if role_of(job).is_other_pods and not replacement:
            await self._delete_if_owned("Service", meta["name"])
            await self._delete_if_owned("NetworkPolicy", meta["name"])
        if is_being_deleted(job):
            return
        manifest = _manifest_of(job)
        if manifest and not (replacement and _manifest_of(replacement.job) == manifest):
            await self.api.delete("ConfigMap", meta["namespace"], manifest)
        await self.api.delete("Job", meta["namespace"], meta["name"], after_its_pods=True)

    async def stop_job(self, job: Object) -> None:
        """Delete a Job, and keep its last failed pod.

        The Job is deleted rather than suspended, because a queue may resume a suspended Job.
        """
        if not is_being_deleted(job):
            own = await self.pods(f"batch.kubernetes.io/controller-uid={job['metadata']['uid']}")
            if failed := list(filter(has_failed, own)):
                await self.keep_pod(max(failed, key=created_at))
            await self.delete_job(job)

    async def abandon_job(self, job: Object) -> None:
        """Delete a Job without waiting for its pod, which is stranded.

        This is safe even if that pod still runs, because the store and the aggregator turn it away.
        """
        await self.api.delete("Job", job["metadata"]["namespace"], job["metadata"]["name"])

    async def keep_pod(self, pod: Object) -> None:
        """Make the Federation the owner of a failed pod, so that its log outlives its Job.

        This replaces the pod that was last kept for the same role.
        """
        await self.delete_kept_pods(like=pod)
        changes = {
            "ownerReferences": [names.owner_reference(self.federation)],
            "labels": {names.KEPT_LABEL: "true"},
            # Remove the Job controller's finalizer. The controller does that only for a pod that a Job
            # owns, or that has no owner.
            "finalizers": [name for name in pod["metadata"].get("finalizers", ()) if name != _JOB_FINALIZER],
        }
        await self.patch_pod(pod, {"metadata": changes})

    async def delete_kept_pods(self, like: Object | None = None) -> None:
        """Delete the pods kept for their logs: all, or those of the same role as the Job or pod `like`."""
        for pod in await self.pods(names.KEPT_LABEL):
            if names.is_owned(pod, self.federation) and (like is None or role_of(pod) == role_of(like)):
                await self.api.delete("Pod", pod["metadata"]["namespace"], pod["metadata"]["name"])

    async def patch_pod(self, pod: Object, changes: Object) -> None:
        """Patch a pod if possible. It may have gone, and a policy that forbids this must not stop the run."""
        meta = pod["metadata"]
        try:
            await self.api.patch("Pod", meta["namespace"], meta["name"], changes)
        except Refused as error:
            if error.code != 404:
                log.warning("Cannot change the pod %s/%s: %s", meta["namespace"], meta["name"], error)

    def needs_replacing(self, job: Object, workload: Workload, *, run_goes_on: bool) -> bool:
        """Say whether to replace a Job. Kubernetes can neither change a Job's pods nor run it again."""
        found = job["metadata"].get("annotations", {})
        wanted = workload.job["metadata"]["annotations"]
        if found.get(INPUTS_ANNOTATION) != wanted[INPUTS_ANNOTATION]:
            return True
        # Replace the Job if the user has added `stateStorage`. That field is not in the digest of the
        # inputs, because a change to the digest would make an upgrade replace every Job.
        if keeps_state_in_its_pod(job) and not keeps_state_in_its_pod(workload.job):
            return True
        # Replace a Job that ended under an earlier generation. A suspended Job of the first release counts
        # as ended, because that release ended Jobs by suspending them.
        was_stopped = is_queued(job) and RUN_ANNOTATION not in found
        is_outdated = found.get(GENERATION_ANNOTATION) != wanted[GENERATION_ANNOTATION]
        if (has_ended(job) or was_stopped) and is_outdated:
            return True
        # Replace a Job that has completed although the run goes on. The previous generation's aggregator
        # may have told the site to stop.
        completed_at = job.get("status", {}).get("completionTime")
        if run_goes_on and completed_at:
            return self.now - datetime.fromisoformat(completed_at) > OUTCOME_DELAY
        return False

    async def _inherited_authority(self) -> Authority | None:
        """Return the CA that an earlier Federation left with `existingClaim`, if there is one."""
        if not self.federation.spec.storage.existing_claim:
            return None
        results = await self._results_claim()
        # A copy of this run's own CA is ignored, because deleting the CA's Secret is how users replace it.
        if not results or claims.last_user(results) == claims.identity(self.federation):
            return None
        kept = await self._get("Secret", secrets.kept_authority_name(self.federation, results))
        return secrets.read_authority(kept) if kept else None

    async def _results_claim(self) -> Object | None:
        """Return the results claim. A run at a URL has none, and no other Federation can continue it."""
        if self.federation.spec.storage.url:
            return None
        return await self._get("PersistentVolumeClaim", claims.results_claim_name(self.federation))

    async def _adopt(self, found: Object, wanted: Object) -> None:
        """Give an object this Federation's labels and annotations, and remove other Federations as owners.

        The labels let the object be found after this Federation has gone. If an earlier owner stayed,
        deleting that owner would delete the object too.
        """
        meta = wanted["metadata"]
        changes = {"annotations": meta["annotations"], "labels": meta["labels"]}
        owners = found["metadata"].get("ownerReferences", [])
        uid = self.federation.metadata.uid
        remaining = [owner for owner in owners if owner["kind"] != KIND or owner["uid"] == uid]
        if remaining != owners:
            changes["ownerReferences"] = remaining
        if not contains(found["metadata"], changes):
            await self.api.patch(wanted["kind"], meta["namespace"], meta["name"], {"metadata": changes})

    async def _apply_policy(self, policy: Object, isolation: Isolation) -> None:
        if isolation == "none":
            await self._delete_if_owned(policy["kind"], policy["metadata"]["name"])
        else:
            await apply_owned(self.api, policy)

    async def _delete_if_owned(self, kind: str, name: str) -> None:
        meta = self.federation.metadata
        await delete_owned(self.api, kind, meta.namespace, name, meta.uid)

    async def _get_or_create(self, wanted: Object) -> Object:
        found = await self._get(wanted["kind"], wanted["metadata"]["name"])
        return found or await self.api.create(wanted)

    async def _get(self, kind: str, name: str) -> Object | None:
        return await self.api.get(kind, self.federation.metadata.namespace, name)


def _manifest_of(job: Object) -> str | None:
    annotations: dict[str, str] = job["metadata"].get("annotations", {})
    return annotations.get(MANIFEST_ANNOTATION)
