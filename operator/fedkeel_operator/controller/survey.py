"""One look at the pods of some Jobs, and at whether their nodes still answer."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self

from fedkeel_operator.controller.api import Api, Refused
from fedkeel_operator.controller.children import Children
from fedkeel_operator.controller.states import condition, created_at, holds, is_going, is_live, site_of
from fedkeel_operator.manifests.names import COMPONENT_LABEL, Object

_OVERDUE = timedelta(seconds=15)
"""After a pod's grace period. A kubelet that runs has ended the pod by then."""
_STUCK = timedelta(seconds=45)
"""The same on a node that answers, where a hung mount or driver may keep a pod from ending."""


@dataclass(frozen=True)
class Survey:
    _pods: dict[tuple[str, str | None], list[Object]]
    """By component and site, oldest first."""
    _lost: set[str]
    """The UIDs of the pods that no kubelet answers for, or that their kubelet cannot end."""
    answering_nodes: set[str]

    @classmethod
    async def of(cls, children: Children, jobs: Collection[Object]) -> Self:
        pods: dict[tuple[str, str | None], list[Object]] = {_role(job): [] for job in jobs}
        for pod in sorted(await children.pods(), key=created_at):
            pods.get(_role(pod), []).append(pod)
        placed = [
            pod for found in pods.values() for pod in found if is_live(pod) and "nodeName" in pod["spec"]
        ]
        answers = {
            name: await _answers(children.api, name) for name in {pod["spec"]["nodeName"] for pod in placed}
        }
        lost = [pod for pod in placed if _is_lost(pod, answers[pod["spec"]["nodeName"]], children.now)]
        return cls(
            pods, {pod["metadata"]["uid"] for pod in lost}, {name for name in answers if answers[name]}
        )

    def pods(self, job: Object) -> list[Object]:
        """Oldest first."""
        return [pod for pod in self._pods.get(_role(job), ()) if _belongs(pod, job)]

    def is_lost(self, pod: Object) -> bool:
        return pod["metadata"]["uid"] in self._lost

    def lost_pod(self, job: Object) -> Object | None:
        """The pod for which the Job would wait for ever."""
        live = [pod for pod in self.pods(job) if is_live(pod)]
        return live[-1] if live and all(map(self.is_lost, live)) else None

    def pod_left_behind(self, job: Object) -> Object | None:
        """One that an earlier Job of the same site had on a node that is still lost."""
        earlier = [pod for pod in self._pods.get(_role(job), ()) if not _belongs(pod, job)]
        return next(filter(self.is_lost, reversed(earlier)), None)


def _role(child: Object) -> tuple[str, str | None]:
    return child["metadata"]["labels"].get(COMPONENT_LABEL, ""), site_of(child)


def _belongs(pod: Object, job: Object) -> bool:
    return any(owner["uid"] == job["metadata"]["uid"] for owner in pod["metadata"].get("ownerReferences", ()))


async def _answers(api: Api, node: str) -> bool | None:
    """None if the operator has only Roles, with which no node can be read."""
    try:
        found = await api.get("Node", "", node)
    except Refused:
        return None
    return bool(found and holds(found, "Ready"))


def _is_lost(pod: Object, node_answers: bool | None, now: datetime) -> bool:
    delay = (
        now - datetime.fromisoformat(pod["metadata"]["deletionTimestamp"]) if is_going(pod) else timedelta()
    )
    if node_answers is not None:
        return not node_answers or delay > _STUCK
    if delay > _OVERDUE:
        return True
    # Kubernetes marks the pods of a silent node as not ready, and leaves the rest as its kubelet wrote it.
    reasons = ["ContainersReady", *(gate["conditionType"] for gate in pod["spec"].get("readinessGates", ()))]
    return condition(pod, "Ready").get("status") == "False" and all(holds(pod, kind) for kind in reasons)
