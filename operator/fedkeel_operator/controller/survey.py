"""Takes a snapshot of some Jobs' pods, and works out which of them are stranded.

A pod is stranded if Kubernetes still counts it as live, but its node does not answer or its kubelet
cannot end it.
"""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self

from fedkeel_operator.controller.api import Api, Refused
from fedkeel_operator.controller.children import Children
from fedkeel_operator.controller.states import (
    Role,
    condition,
    created_at,
    holds,
    is_being_deleted,
    is_live,
    pod_number,
    pods_wanted,
    role_of,
    site_of,
)
from fedkeel_operator.manifests.names import COLLABORATOR, COMPONENT_LABEL, FIRST, OTHER, POD_LABEL, Object

_OVERDUE = timedelta(seconds=15)
"""A deleted pod counts as stranded this long after its grace period, if its node cannot be read.

A kubelet that works would have ended it sooner.
"""
_STUCK = timedelta(seconds=45)
"""The same limit on a node that answers, where a hung mount or driver may keep a pod from ending."""


@dataclass(frozen=True)
class Survey:
    """The pods of some Jobs at one moment, and the state of their nodes."""

    _pods: dict[tuple[str, Role], list[Object]]
    """The pods by component and role, oldest first. Those of earlier Jobs are included."""
    _stranded: set[str]
    """The UIDs of the pods that no kubelet answers for, or that their kubelet cannot end."""
    answering_nodes: set[str]

    @classmethod
    async def of(cls, children: Children, jobs: Collection[Object]) -> Self:
        by_role: dict[tuple[str, Role], list[Object]] = {_role(job): [] for job in jobs}
        for job in filter(_is_of_a_first_pod, jobs):
            by_role.setdefault(_others_role(job), [])
        scheduled = []
        for pod in sorted(await children.pods(), key=created_at):
            if _role(pod) not in by_role:
                continue
            by_role[_role(pod)].append(pod)
            if is_live(pod) and "nodeName" in pod["spec"]:
                scheduled.append(pod)
        nodes = {pod["spec"]["nodeName"] for pod in scheduled}
        answers = {node: await _answers(children.api, node) for node in nodes}
        stranded = {
            pod["metadata"]["uid"]
            for pod in scheduled
            if _is_stranded(pod, answers[pod["spec"]["nodeName"]], children.now)
        }
        answering_nodes = {node for node in nodes if answers[node]}
        return cls(by_role, stranded, answering_nodes)

    def pods(self, job: Object) -> list[Object]:
        """Return the Job's own pods, oldest first."""
        return [pod for pod in self._pods.get(_role(job), ()) if _belongs(pod, job)]

    def other_pods(self, first_pod: Object) -> list[Object]:
        """Return the other pods of this pod's site that have not ended and are not being deleted."""
        pods = self._pods.get(_others_role(first_pod), ())
        return [pod for pod in pods if is_live(pod) and not is_being_deleted(pod)]

    def is_stranded(self, pod: Object) -> bool:
        return pod["metadata"]["uid"] in self._stranded

    def places(self, job: Object) -> list[list[Object]]:
        """Return the Job's own pods, oldest first, in a list for each place that has had one."""
        by_number: dict[int, list[Object]] = {}
        for pod in self.pods(job):
            by_number.setdefault(pod_number(pod), []).append(pod)
        return [by_number[number] for number in sorted(by_number)]

    def stranded_pod(self, job: Object) -> Object | None:
        """Return the newest live pod of a place in which all live pods are stranded.

        The Job controller would wait for such a pod for ever.
        """
        for pods in self.places(job):
            live = [pod for pod in pods if is_live(pod)]
            if live and all(map(self.is_stranded, live)):
                return live[-1]
        return None

    def ended_pods(self, job: Object) -> list[Object]:
        """Return the pods of the Job's places that have no live pod now, oldest first."""
        vacant = [pods for pods in self.places(job) if not any(map(is_live, pods))]
        return sorted((pod for pods in vacant for pod in pods), key=created_at)

    def is_full(self, job: Object) -> bool:
        """Say whether each of the Job's places has a live pod."""
        return len({pod_number(pod) for pod in self.pods(job) if is_live(pod)}) >= pods_wanted(job)

    def pod_left_behind(self, job: Object) -> Object | None:
        """Return a stranded pod that an earlier Job of the same site has left, if there is one."""
        earlier = [pod for pod in self._pods.get(_role(job), ()) if not _belongs(pod, job)]
        return next(filter(self.is_stranded, reversed(earlier)), None)


async def with_pods_recounted(children: Children, jobs: list[Object]) -> list[Object]:
    """Return the Jobs, with the status of each that has several pods corrected from the pods themselves.

    Kubernetes 1.34 fails to update a Job's status while one pod waits for its back-off and others are ready.
    The status then shows the lost pod as ready, for up to minutes.
    """
    if all(pods_wanted(job) == 1 for job in jobs):
        return jobs
    live = list(filter(is_live, await children.pods(f"{POD_LABEL}={OTHER}")))
    return [_recounted(job, live) if pods_wanted(job) > 1 else job for job in jobs]


def _recounted(job: Object, live_pods: list[Object]) -> Object:
    own = [pod for pod in live_pods if _belongs(pod, job)]
    active = [pod for pod in own if not is_being_deleted(pod)]
    counts = {
        "active": len(active),
        "terminating": len(own) - len(active),
        "ready": sum(holds(pod, "Ready") for pod in active),
    }
    return job | {"status": job.get("status", {}) | counts}


def _role(child: Object) -> tuple[str, Role]:
    """Return the component too, because a pod of the plugin's has no site, like the aggregator's."""
    return child["metadata"]["labels"].get(COMPONENT_LABEL, ""), role_of(child)


def _is_of_a_first_pod(job: Object) -> bool:
    return bool(job["spec"]["template"]["metadata"]["labels"].get(POD_LABEL) == FIRST)


def _others_role(child: Object) -> tuple[str, Role]:
    return COLLABORATOR, Role(site_of(child), is_other_pods=True)


def _belongs(pod: Object, job: Object) -> bool:
    return any(owner["uid"] == job["metadata"]["uid"] for owner in pod["metadata"].get("ownerReferences", ()))


async def _answers(api: Api, node: str) -> bool | None:
    """Say whether a node is Ready. Return None if the operator has only Roles, which cannot read nodes."""
    try:
        found = await api.get("Node", "", node)
    except Refused:
        return None
    return bool(found and holds(found, "Ready"))


def _is_stranded(pod: Object, node_answers: bool | None, now: datetime) -> bool:
    overdue_by = timedelta()
    if is_being_deleted(pod):
        overdue_by = now - datetime.fromisoformat(pod["metadata"]["deletionTimestamp"])
    if node_answers is not None:
        return not node_answers or overdue_by > _STUCK
    if overdue_by > _OVERDUE:
        return True
    # Kubernetes marks the pods of a silent node as not Ready, and leaves their other conditions alone.
    # So a pod is on such a node if it is not Ready although all that Ready depends on is true.
    gates = [gate["conditionType"] for gate in pod["spec"].get("readinessGates", ())]
    should_be_ready = all(holds(pod, kind) for kind in ("ContainersReady", *gates))
    return should_be_ready and condition(pod, "Ready").get("status") == "False"
