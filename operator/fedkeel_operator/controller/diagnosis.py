"""Finds out why a Job has no working pod, and says so in terms of the site."""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta

from fedkeel.process import Exit
from fedkeel.text import printable
from fedkeel_operator.controller import states
from fedkeel_operator.controller.api import Api
from fedkeel_operator.controller.reporting import CLAIM_UNBOUND, QUEUED, Finding, who
from fedkeel_operator.controller.survey import Survey
from fedkeel_operator.manifests.names import Object

PULL_FAILED = "ImagePullFailed"
NODE_LOST = "NodeLost"
EVICTED = "Evicted"

_GRACE = timedelta(seconds=10)
"""A pod takes a moment to be placed, and a volume to mount."""
_PROVISIONING = timedelta(seconds=45)
"""How long a claim may stay unbound with no complaint from anyone."""
_PULL_REASONS = ("ErrImagePull", "ErrImageNeverPull", "ImagePullBackOff", "InvalidImageName")
_DETAIL_CHARS = 400
_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"


@dataclass(frozen=True)
class Cause:
    reason: str
    what: str
    detail: str
    pod_uid: str | None = None
    """Of the pod that was lost, if that is the cause."""

    def finding(self, site: str | None) -> Finding:
        detail = printable(" ".join(self.detail.split()))[:_DETAIL_CHARS]
        return Finding(self.reason, f"{who(site)} {self.what}: {detail}")


class Diagnosis:
    def __init__(self, api: Api, survey: Survey, now: datetime) -> None:
        self._api = api
        self._survey = survey
        self._now = now

    async def of(self, job: Object) -> Cause | None:
        """This may cost several calls."""
        if states.is_queued(job):
            return _queued(job)
        if lost := self._survey.lost_pod(job):
            return (
                _stuck(lost) if lost["spec"]["nodeName"] in self._survey.answering_nodes else _node_lost(lost)
            )
        pods = [pod for pod in self._survey.pods(job) if not states.is_going(pod)]
        if live := [pod for pod in pods if states.is_live(pod)]:
            if states.end_beside_a_sidecar(live[-1]):
                return _why_ended(live[-1])
            is_pending = live[-1]["status"]["phase"] == "Pending"
            return (
                await self._why_pending(live[-1], self._survey.pod_left_behind(job)) if is_pending else None
            )
        is_stuck = not job.get("status", {}).get("succeeded") and self._age(job) > _GRACE
        since = pods[-1]["metadata"]["creationTimestamp"] if pods else ""
        if is_stuck and (refusal := await self._warning(job, "FailedCreate", since=since)):
            # Each try names another pod, which would make a new message of the same refusal.
            refusal = re.sub(r'^Error creating: (pods "[^"]*" is forbidden: )?', "", refusal)
            return Cause(
                "QuotaExceeded" if "quota" in refusal else "PodRefused", "cannot have a pod", refusal
            )
        return _why_ended(pods[-1]) if pods and states.has_failed(pods[-1]) else None

    async def _why_pending(self, pod: Object, left_behind: Object | None) -> Cause | None:
        for container in states.containers(pod):
            waiting = container["state"].get("waiting", {})
            detail = waiting.get("message") or waiting.get("reason", "")
            if waiting.get("reason") in _PULL_REASONS:
                return Cause(PULL_FAILED, f"cannot pull the image {container['image']}", detail)
            if waiting.get("reason") in ("CreateContainerConfigError", "CreateContainerError"):
                return Cause("ContainerNotCreated", f"cannot start its container {container['name']}", detail)
            if waiting.get("reason") == "CrashLoopBackOff":
                return Cause("Crashed", "cannot start", f"a sidecar keeps ending; {_see_log(pod, container)}")
        if self._age(pod) <= _GRACE:
            return None
        if "nodeName" not in pod["spec"]:
            return await self._why_unplaced(pod, left_behind)
        warning = await self._warning(pod, "FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")
        if left_behind and "Multi-Attach" in warning:
            return _held(pod, left_behind)
        reason = "MountFailed" if "olume" in warning else "ContainerNotCreated"
        return Cause(reason, "cannot start its pod", warning) if warning else None

    async def _why_unplaced(self, pod: Object, left_behind: Object | None) -> Cause | None:
        verdict = states.condition(pod, "PodScheduled").get("message", "")
        # A claim that binds on first use is also unbound while no node fits for another reason.
        if not verdict or re.search("persistent ?volume|volume node affinity", verdict, re.IGNORECASE):
            for name in _claim_names(pod):
                claim = await self._api.get("PersistentVolumeClaim", pod["metadata"]["namespace"], name)
                if claim and claim["status"].get("phase") == "Bound":
                    continue
                why = await self._warning(claim, "ProvisioningFailed") if claim else "it does not exist"
                if not why and self._age(pod) <= _PROVISIONING:
                    return None
                return Cause(
                    CLAIM_UNBOUND, f"waits for the claim {name}", why or verdict or "it is not bound"
                )
            if left_behind and verdict:
                return _held(pod, left_behind)
        return Cause("Unschedulable", "cannot be scheduled", verdict) if verdict else None

    async def _warning(self, subject: Object, *reasons: str, since: str = "") -> str:
        meta = subject["metadata"]
        found = await self._api.find(
            "Event", meta["namespace"], fields=f"involvedObject.uid={meta['uid']},type=Warning"
        )
        events = [event for event in found if event["reason"] in reasons]
        newest = max(events, key=lambda event: event.get("lastTimestamp") or "", default={})
        if since and (newest.get("lastTimestamp") or "") <= since:
            return ""
        return str(newest.get("message", "")).removeprefix("(combined from similar events): ")

    def _age(self, child: Object) -> timedelta:
        return self._now - states.created_at(child)


def _queued(job: Object) -> Cause:
    meta = job["metadata"]
    if queue := meta["labels"].get(_QUEUE_LABEL):
        return Cause(QUEUED, "is queued", f"its Job waits in the queue {queue}; see kubectl get workloads")
    return Cause(QUEUED, "is queued", f"Job {meta['name']} is suspended, and starts when that is undone")


def _node_lost(pod: Object) -> Cause:
    node = pod["spec"]["nodeName"]
    advice = "the pod is replaced unless it still works or is pinned there; bring the node back, or delete it"
    return Cause(NODE_LOST, f"lost its node {node}", advice, pod["metadata"]["uid"])


def _stuck(pod: Object) -> Cause:
    meta, node = pod["metadata"], pod["spec"]["nodeName"]
    advice = (
        "it is replaced unless it is pinned there; look for a hung mount or driver on the node, "
        f"and then run kubectl delete pod {meta['name']} --force"
    )
    return Cause("PodStuck", f"has a pod that does not end on node {node}", advice, meta["uid"])


def _held(pod: Object, left_behind: Object) -> Cause:
    node, claims = left_behind["spec"]["nodeName"], " or ".join(_claim_names(pod))
    advice = (
        "bring the node back. If it is off for good and the volume is not on its own disk, free that with "
        f"kubectl taint node {node} node.kubernetes.io/out-of-service=nodeshutdown:NoExecute"
    )
    return Cause(NODE_LOST, f"is held to the lost node {node} by the claim {claims}", advice)


def _why_ended(pod: Object) -> Cause | None:
    status, uid = pod["status"], pod["metadata"]["uid"]
    # The operator itself sets a deadline, to end a pod whose sidecar has outlived our container.
    if (reason := status.get("reason")) and reason != "DeadlineExceeded":
        node, said = pod["spec"].get("nodeName"), status.get("message", "").strip().rstrip(".") or reason
        advice = "Give its podTemplate requests and limits that fit what it uses, or another node"
        is_about_room = reason == EVICTED or reason.startswith("OutOf")
        detail = f"{said:.280}. {advice if is_about_room else f'See kubectl describe node {node}'}"
        was_refused = said.startswith("Pod was rejected")
        return Cause(
            EVICTED, f"was {'refused by' if was_refused else 'evicted from'} node {node}", detail, uid
        )
    if states.holds(pod, "DisruptionTarget"):
        return None
    # A new site is turned away until the aggregator has restarted with its name.
    harmless = (0, Exit.TERMINATED, *((Exit.RETRY,) if states.site_of(pod) else ()))
    ours = states.our_container(pod)
    # A sidecar ends when it is told to, with whatever code.
    first = [spec["name"] for spec in pod["spec"].get("initContainers", ()) if "restartPolicy" not in spec]
    for container in (found for found in states.containers(pod) if found is ours or found["name"] in first):
        end = container["state"].get("terminated", {})
        if end.get("reason") == "OOMKilled":
            fix = f"raise the memory limit of container {container['name']} in its podTemplate"
            return Cause("OutOfMemory", "was killed for lack of memory", fix, uid)
        if end and end["exitCode"] not in (harmless if container is ours else (0,)):
            last_words = end.get("message", "").strip().rpartition("\n")[2]
            what = f"exited with code {end['exitCode']} in container {container['name']}"
            return Cause("Crashed", what, f"{_see_log(pod, container)}. {last_words}", uid)
    return None


def _see_log(pod: Object, container: Object) -> str:
    return f"see kubectl logs {pod['metadata']['name']} -c {container['name']}"


def _claim_names(pod: Object) -> list[str]:
    sources = (volume.get("persistentVolumeClaim") for volume in pod["spec"].get("volumes", ()))
    return [source["claimName"] for source in sources if source]
