"""Finds out why a Job has no working pod, and says so in terms of the site."""

import re
from dataclasses import dataclass, replace
from datetime import datetime, timedelta

from fedkeel.process import Exit
from fedkeel.spec.pods import GATHERING_PORT
from fedkeel.text import printable, some
from fedkeel_operator.controller import states
from fedkeel_operator.controller.api import Api
from fedkeel_operator.controller.reporting import CLAIM_UNBOUND, QUEUED, Finding, who
from fedkeel_operator.controller.survey import Survey
from fedkeel_operator.manifests.gathering import PODS_ANNOTATION
from fedkeel_operator.manifests.names import FEDERATION_LABEL, SITE_LABEL, Object

PULL_FAILED = "ImagePullFailed"
NODE_LOST = "NodeLost"
EVICTED = "Evicted"

_GRACE = timedelta(seconds=10)
"""How long a new pod may take to be scheduled and to mount its volumes before that is looked into."""
_PROVISIONING = timedelta(seconds=45)
"""How long a claim may stay unbound before that is reported, if no Event says that provisioning failed."""
_GATHERING = timedelta(seconds=45)
"""How long a first pod may wait for its site's other pods before that is reported. DNS may lag by 30 s."""
_PULL_REASONS = ("ErrImagePull", "ErrImageNeverPull", "ImagePullBackOff", "InvalidImageName")
_DETAIL_CHARS = 400
_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"


@dataclass(frozen=True)
class Cause:
    """Why a Job has no working pod. Users read it as "Site NAME `what`: `detail`"."""

    reason: str
    what: str
    detail: str
    pod_uid: str | None = None
    """The UID of the pod that failed or is stranded, if that is the cause."""
    pod_number: int = 0
    """Which of the site's pods this is about."""

    def finding(self, site: str | None) -> Finding:
        detail = printable(" ".join(self.detail.split()))[:_DETAIL_CHARS]
        return Finding(self.reason, f"{who(site, self.pod_number)} {self.what}: {detail}")


class Diagnosis:
    """Explains Jobs that are not ready, from a survey of their pods and from Kubernetes' Events."""

    def __init__(self, api: Api, survey: Survey, now: datetime) -> None:
        self._api = api
        self._survey = survey
        self._now = now

    async def of(self, job: Object) -> Cause | None:
        """Return why the Job has no working pod, if a cause is known. This may take several API calls."""
        if states.is_queued(job):
            return _queued(job)
        if stranded := self._survey.stranded_pod(job):
            if stranded["spec"]["nodeName"] in self._survey.answering_nodes:
                return _about(stranded, _stuck(stranded))
            return _about(stranded, _node_lost(stranded))
        places = [
            [pod for pod in pods if not states.is_being_deleted(pod)] for pods in self._survey.places(job)
        ]
        filled = 0
        ended = []
        for pods in places:
            live = [pod for pod in pods if states.is_live(pod)]
            if not live:
                ended += pods
                continue
            filled += 1
            if cause := await self._why_not_working(job, live[-1]):
                return _about(live[-1], cause)
        if filled >= states.pods_wanted(job):
            return None
        ended.sort(key=states.created_at)
        if refusal := await self._why_not_created(job, ended):
            return refusal
        if ended and states.has_failed(ended[-1]):
            return _about(ended[-1], _why_ended(ended[-1]))
        return None

    async def _why_not_working(self, job: Object, live_pod: Object) -> Cause | None:
        if states.exit_masked_by_sidecar(live_pod):
            return _why_ended(live_pod)
        if live_pod["status"]["phase"] == "Pending":
            return await self._why_pending(live_pod, self._survey.pod_left_behind(job))
        return self._why_gathering(live_pod)

    def _why_gathering(self, first: Object) -> Cause | None:
        """Explain a first pod whose probe says that it waits for the site's other pods."""
        pods = first["metadata"].get("annotations", {}).get(PODS_ANNOTATION)
        waiting_since = states.failing_its_probe_since(first)
        if not (pods and waiting_since) or self._now - waiting_since <= _GATHERING:
            return None
        others = self._survey.other_pods(first)
        started = {states.pod_number(pod): at for pod in others if (at := states.running_since(pod))}
        if missing := [str(number) for number in range(1, int(pods)) if number not in started]:
            advice = f"see kubectl describe jobs,pods -l {_site_selector(first)}"
            detail = f"these have not started: {some(missing)}; {advice}"
            return Cause("PodsMissing", "waits for its other pods", detail)
        if self._now - max(started.values(), default=self._now) <= _GATHERING:
            return None
        detail = (
            f"they run, but not all have reached port {GATHERING_PORT} of its first pod; check DNS, "
            "NetworkPolicies and any service mesh, and see kubectl fedkeel logs "
            f"{first['metadata']['labels'][FEDERATION_LABEL]} {states.site_of(first)}"
        )
        return Cause("PodsUnreachable", "has pods that cannot reach each other", detail)

    async def _why_not_created(self, job: Object, pods: list[Object]) -> Cause | None:
        """Look for a refusal to create the Job's next pod, such as a quota's."""
        if job.get("status", {}).get("succeeded") or self._age(job) <= _GRACE:
            return None
        since = pods[-1]["metadata"]["creationTimestamp"] if pods else ""
        refusal = await self._warning(job, "FailedCreate", since=since)
        if not refusal:
            return None
        # Drop the pod's name. It differs with each try, so the same refusal would look like a new one.
        refusal = re.sub(r'^Error creating: (pods "[^"]*" is forbidden: )?', "", refusal)
        reason = "QuotaExceeded" if "quota" in refusal else "PodRefused"
        return Cause(reason, "cannot have a pod", refusal)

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
        if not warning:
            return None
        if left_behind and "Multi-Attach" in warning:
            return _held(pod, left_behind)
        # "olume" matches both of the kubelet's spellings, "volume" and "MountVolume".
        reason = "MountFailed" if "olume" in warning else "ContainerNotCreated"
        return Cause(reason, "cannot start its pod", warning)

    async def _why_unplaced(self, pod: Object, left_behind: Object | None) -> Cause | None:
        verdict = states.condition(pod, "PodScheduled").get("message", "")
        # Blame a claim only if the scheduler does, or has said nothing. A claim that binds on first use
        # also stays unbound while no node fits for another reason.
        if not verdict or re.search("persistent ?volume|volume node affinity", verdict, re.IGNORECASE):
            for name in _claim_names(pod):
                claim = await self._api.get("PersistentVolumeClaim", pod["metadata"]["namespace"], name)
                if claim and claim["status"].get("phase") == "Bound":
                    continue
                if claim:
                    why = await self._warning(claim, "ProvisioningFailed")
                else:
                    why = "it does not exist"
                if not why and self._age(pod) <= _PROVISIONING:
                    return None
                return Cause(
                    CLAIM_UNBOUND, f"waits for the claim {name}", why or verdict or "it is not bound"
                )
            if left_behind and verdict:
                return _held(pod, left_behind)
        if verdict:
            return Cause("Unschedulable", "cannot be scheduled", verdict)
        return None

    async def _warning(self, subject: Object, *reasons: str, since: str = "") -> str:
        """Return the message of the newest Warning with one of these reasons after `since`, or else ""."""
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


def _about(pod: Object, cause: Cause | None) -> Cause | None:
    return cause and replace(cause, pod_number=states.pod_number(pod))


def _site_selector(pod: Object) -> str:
    labels = pod["metadata"]["labels"]
    return ",".join(f"{name}={labels[name]}" for name in (FEDERATION_LABEL, SITE_LABEL))


def _queued(job: Object) -> Cause:
    meta = job["metadata"]
    if queue := meta["labels"].get(_QUEUE_LABEL):
        return Cause(QUEUED, "is queued", f"its Job waits in the queue {queue}; see kubectl get workloads")
    return Cause(QUEUED, "is queued", f"Job {meta['name']} is suspended, and starts when that is undone")


def _node_lost(pod: Object) -> Cause:
    node = pod["spec"]["nodeName"]
    exception = "is pinned there" if states.pod_number(pod) else "still works or is pinned there"
    advice = f"the pod is replaced unless it {exception}; bring the node back, or delete it"
    return Cause(NODE_LOST, f"lost its node {node}", advice, pod["metadata"]["uid"])


def _stuck(pod: Object) -> Cause:
    meta = pod["metadata"]
    node = pod["spec"]["nodeName"]
    advice = (
        "it is replaced unless it is pinned there; look for a hung mount or driver on the node, "
        f"and then run kubectl delete pod {meta['name']} --force"
    )
    return Cause("PodStuck", f"has a pod that does not end on node {node}", advice, meta["uid"])


def _held(pod: Object, left_behind: Object) -> Cause:
    """Explain a pod that cannot have its volume, because a stranded pod of an earlier Job holds it."""
    node = left_behind["spec"]["nodeName"]
    claims = " or ".join(_claim_names(pod))
    advice = (
        "bring the node back. If it is off for good and the volume is not on its own disk, free that with "
        f"kubectl taint node {node} node.kubernetes.io/out-of-service=nodeshutdown:NoExecute"
    )
    return Cause(NODE_LOST, f"is held to the lost node {node} by the claim {claims}", advice)


def _why_ended(pod: Object) -> Cause | None:
    reason = pod["status"].get("reason")
    # For DeadlineExceeded, look at the containers instead. The operator sets that deadline itself, when a
    # sidecar outlives our container.
    if reason and reason != "DeadlineExceeded":
        return _evicted(pod, reason)
    if states.holds(pod, "DisruptionTarget"):
        return None
    for container in states.containers(pod):
        if cause := _why_container_failed(pod, container):
            return cause
    return None


def _evicted(pod: Object, reason: str) -> Cause:
    """Explain a pod that its node has evicted, or has refused to run."""
    node = pod["spec"].get("nodeName")
    message = pod["status"].get("message", "").strip().rstrip(".") or reason
    if reason == EVICTED or reason.startswith("OutOf"):
        advice = "Give its podTemplate requests and limits that fit what it uses, or another node"
    else:
        advice = f"See kubectl describe node {node}"
    verb = "refused by" if message.startswith("Pod was rejected") else "evicted from"
    return Cause(EVICTED, f"was {verb} node {node}", f"{message:.280}. {advice}", pod["metadata"]["uid"])


def _why_container_failed(pod: Object, container: Object) -> Cause | None:
    name = container["name"]
    if container is states.our_container(pod):
        harmless_codes = [0, Exit.TERMINATED]
        if states.site_of(pod):
            # Do not report a site that exits to try again. A new site is turned away until the aggregator
            # has restarted with its name.
            harmless_codes.append(Exit.RETRY)
    elif _is_plain_init_container(pod, name):
        harmless_codes = [0]
    else:
        # Ignore a sidecar's exit. A sidecar is stopped with its pod, and may then exit with any code.
        return None
    end = container["state"].get("terminated", {})
    uid = pod["metadata"]["uid"]
    if end.get("reason") == "OOMKilled":
        fix = f"raise the memory limit of container {name} in its podTemplate"
        return Cause("OutOfMemory", "was killed for lack of memory", fix, uid)
    if end and end["exitCode"] not in harmless_codes:
        last_line = end.get("message", "").strip().rpartition("\n")[2]
        what = f"exited with code {end['exitCode']} in container {name}"
        return Cause("Crashed", what, f"{_see_log(pod, container)}. {last_line}", uid)
    return None


def _is_plain_init_container(pod: Object, name: str) -> bool:
    """Tell an init container from a native sidecar, which is listed with them but has a restartPolicy."""
    specs = pod["spec"].get("initContainers", ())
    return any(spec["name"] == name and "restartPolicy" not in spec for spec in specs)


def _see_log(pod: Object, container: Object) -> str:
    return f"see kubectl logs {pod['metadata']['name']} -c {container['name']}"


def _claim_names(pod: Object) -> list[str]:
    sources = (volume.get("persistentVolumeClaim") for volume in pod["spec"].get("volumes", ()))
    return [source["claimName"] for source in sources if source]
