"""Reads the state of a Job or a pod from its fields. It makes no API calls."""

from datetime import datetime
from typing import NamedTuple

from fedkeel_operator.manifests.names import AGGREGATOR, COLLABORATOR, OTHER, POD_LABEL, SITE_LABEL, Object

_INDEX_ANNOTATION = "batch.kubernetes.io/job-completion-index"


class Role(NamedTuple):
    """What a Job and its pods are for. A run has one Job for each role."""

    site: str | None
    """The site's name, or None for the aggregator."""
    is_other_pods: bool
    """Whether these are the pods that a site has besides its first."""


def site_of(child: Object) -> str | None:
    """Return the site that a Job or a pod belongs to, or None for the aggregator."""
    labels: dict[str, str] = child["metadata"]["labels"]
    return labels.get(SITE_LABEL)


def role_of(child: Object) -> Role:
    return Role(site_of(child), child["metadata"]["labels"].get(POD_LABEL) == OTHER)


def pod_number(pod: Object) -> int:
    """Return a pod's place in its site. The first pod is number 0, and the others' Job counts from there."""
    if not role_of(pod).is_other_pods:
        return 0
    return int(pod["metadata"]["annotations"][_INDEX_ANNOTATION]) + 1


def pods_wanted(job: Object) -> int:
    return int(job["spec"]["completions"])


def created_at(child: Object) -> datetime:
    return datetime.fromisoformat(child["metadata"]["creationTimestamp"])


def is_being_deleted(child: Object) -> bool:
    return "deletionTimestamp" in child["metadata"]


def condition(child: Object, kind: str) -> Object:
    """Return the condition of this type, or an empty dict."""
    conditions = child.get("status", {}).get("conditions", ())
    return next((found for found in conditions if found["type"] == kind), {})


def holds(child: Object, kind: str) -> bool:
    """Say whether the condition of this type is true."""
    return condition(child, kind).get("status") == "True"


def is_ready(job: Object | None) -> bool:
    """Say whether all of the Job's pods are ready."""
    return bool(job and job.get("status", {}).get("ready", 0) >= pods_wanted(job))


def has_ended(job: Object) -> bool:
    return holds(job, "Complete") or holds(job, "Failed")


def is_queued(job: Object) -> bool:
    """Say whether a queue such as Kueue, or a person, has suspended the Job. The operator never does."""
    return bool(job["spec"].get("suspend")) and not has_ended(job)


def lacks_a_pod(job: Object) -> bool:
    """Say whether the Job has fewer pods than it should, with all its earlier pods accounted for."""
    if has_ended(job) or holds(job, "FailureTarget") or is_queued(job):
        return False
    status = job.get("status", {})
    if status.get("uncountedTerminatedPods"):
        return False
    present = sum(status.get(count, 0) for count in ("active", "terminating", "succeeded"))
    return bool(present < pods_wanted(job))


def is_live(pod: Object) -> bool:
    return pod["status"]["phase"] not in ("Succeeded", "Failed")


def has_failed(pod: Object) -> bool:
    """Say whether a pod has failed by itself. A deleted pod also passes through the phase Failed."""
    return pod["status"]["phase"] == "Failed" and not is_being_deleted(pod)


def containers(pod: Object) -> list[Object]:
    """Return the statuses of the pod's containers, with the init containers first."""
    return [*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ())]


def our_container(pod: Object) -> Object:
    """Return the status of the container that runs fedkeel, or an empty dict."""
    name = COLLABORATOR if site_of(pod) else AGGREGATOR
    return next((container for container in containers(pod) if container["name"] == name), {})


def running_since(pod: Object) -> datetime | None:
    """Return when our container started, or None if it does not run."""
    started_at = our_container(pod).get("state", {}).get("running", {}).get("startedAt")
    return datetime.fromisoformat(started_at) if started_at else None


def failing_its_probe_since(pod: Object) -> datetime | None:
    """Return since when our container has been running without being ready, or None if that is not so."""
    started_at = running_since(pod)
    changed_at = condition(pod, "ContainersReady").get("lastTransitionTime")
    if not (started_at and changed_at) or our_container(pod)["ready"]:
        return None
    return max(started_at, datetime.fromisoformat(changed_at))


def exit_masked_by_sidecar(pod: Object) -> Object:
    """Return how our container ended, if another container keeps the pod running. Else return an empty dict.

    Native sidecars do not count, because the kubelet ends those itself.
    """
    if not is_live(pod) or is_being_deleted(pod):
        return {}
    if all("terminated" in container["state"] for container in pod["status"].get("containerStatuses", ())):
        return {}
    end: Object = our_container(pod).get("state", {}).get("terminated", {})
    return end
