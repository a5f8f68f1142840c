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
    condition,
    created_at,
    holds,
    is_being_deleted,
    is_live,
    site_of,
)
from fedkeel_operator.manifests.names import COMPONENT_LABEL, Object

_OVERDUE = timedelta(seconds=15)
"""A deleted pod counts as stranded this long after its grace period, if its node cannot be read.

A kubelet that works would have ended it sooner.
"""
_STUCK = timedelta(seconds=45)
"""The same limit on a node that answers, where a hung mount or driver may keep a pod from ending."""


@dataclass(frozen=True)
class Survey:
    """The pods of some Jobs at one moment, and the state of their nodes."""

    _pods: dict[tuple[str, str | None], list[Object]]
    """The pods by component and site, oldest first. Those of earlier Jobs are included."""
    _stranded: set[str]
    """The UIDs of the pods that no kubelet answers for, or that their kubelet cannot end."""
    answering_nodes: set[str]

    @classmethod
    async def of(cls, children: Children, jobs: Collection[Object]) -> Self:
        by_role: dict[tuple[str, str | None], list[Object]] = {_role(job): [] for job in jobs}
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

    def is_stranded(self, pod: Object) -> bool:
        return pod["metadata"]["uid"] in self._stranded

    def stranded_pod(self, job: Object) -> Object | None:
        """Return the Job's newest live pod if all its live pods are stranded.

        The Job controller would wait for such a pod for ever.
        """
        live = [pod for pod in self.pods(job) if is_live(pod)]
        if live and all(map(self.is_stranded, live)):
            return live[-1]
        return None

    def pod_left_behind(self, job: Object) -> Object | None:
        """Return a stranded pod that an earlier Job of the same site has left, if there is one."""
        earlier = [pod for pod in self._pods.get(_role(job), ()) if not _belongs(pod, job)]
        return next(filter(self.is_stranded, reversed(earlier)), None)


def _role(child: Object) -> tuple[str, str | None]:
    return child["metadata"]["labels"].get(COMPONENT_LABEL, ""), site_of(child)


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
