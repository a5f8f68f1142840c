"""Reads how a Job or a pod stands. No calls are made here."""

from datetime import datetime

from fedkeel_operator.manifests.names import AGGREGATOR, COLLABORATOR, SITE_LABEL, Object


def site_of(child: Object) -> str | None:
    labels: dict[str, str] = child["metadata"]["labels"]
    return labels.get(SITE_LABEL)


def created_at(child: Object) -> datetime:
    return datetime.fromisoformat(child["metadata"]["creationTimestamp"])


def is_going(child: Object) -> bool:
    return "deletionTimestamp" in child["metadata"]


def condition(child: Object, kind: str) -> Object:
    """Empty if there is none."""
    return next(
        (found for found in child.get("status", {}).get("conditions", ()) if found["type"] == kind), {}
    )


def holds(child: Object, kind: str) -> bool:
    return condition(child, kind).get("status") == "True"


def is_ready(job: Object | None) -> bool:
    return bool(job and job.get("status", {}).get("ready"))


def has_ended(job: Object) -> bool:
    return holds(job, "Complete") or holds(job, "Failed")


def is_queued(job: Object) -> bool:
    """The operator suspends no Job, so someone else has, as Kueue does."""
    return bool(job["spec"].get("suspend")) and not has_ended(job)


def lacks_a_pod(job: Object) -> bool:
    """Whether the Job is to have a pod, and Kubernetes has accounted for all that it has had."""
    signs_of_life = ("active", "terminating", "succeeded", "uncountedTerminatedPods")
    is_ending = has_ended(job) or holds(job, "FailureTarget")
    return not (is_ending or is_queued(job) or any(job.get("status", {}).get(sign) for sign in signs_of_life))


def is_live(pod: Object) -> bool:
    return pod["status"]["phase"] not in ("Succeeded", "Failed")


def has_failed(pod: Object) -> bool:
    """A pod that someone has deleted fails too, on its way out."""
    return pod["status"]["phase"] == "Failed" and not is_going(pod)


def containers(pod: Object) -> list[Object]:
    """Their statuses, with the init containers' first."""
    return [*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ())]


def our_container(pod: Object) -> Object:
    """Its status, or nothing."""
    name = COLLABORATOR if site_of(pod) else AGGREGATOR
    return next((container for container in containers(pod) if container["name"] == name), {})


def end_beside_a_sidecar(pod: Object) -> Object:
    """How our container ended, if another keeps the pod running. The kubelet ends native sidecars itself."""
    others = pod["status"].get("containerStatuses", ())
    is_kept_alive = is_live(pod) and any("terminated" not in container["state"] for container in others)
    end: Object = our_container(pod).get("state", {}).get("terminated", {})
    return end if is_kept_alive and not is_going(pod) else {}
