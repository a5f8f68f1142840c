"""Holds the chart's settings for every Federation's pods."""

from dataclasses import dataclass, field
from typing import Literal

from fedkeel.spec.pods import FIXED_IDS
from fedkeel_operator.manifests.names import AGGREGATOR, Object
from fedkeel_operator.manifests.pods import DELETE
from fedkeel_operator.manifests.status import Images

Isolation = Literal["none", "ingress", "egress"]
"""What NetworkPolicies limit: nothing, incoming traffic, or that and the sites' outgoing traffic."""


@dataclass(frozen=True)
class Defaults:
    """The settings that the operator gets as flags. A change reaches only Jobs that are made after it."""

    images: Images
    linger_seconds: int
    """How long the aggregator of a finished run goes on serving metrics."""
    pull_secrets: tuple[str, ...] = ()
    resources: dict[str, Object] = field(default_factory=dict)
    """The default requests and limits, by container name."""
    log_format: str = "text"
    pull_policy: str | None = None
    """The imagePullPolicy for the two `images`. It does not apply to a user's image."""
    is_openshift: bool = False
    isolation: Isolation = "ingress"

    def resources_of(self, container: str) -> Object:
        # The aggregator needs about this much at most, whatever the size of the model.
        memory = "512Mi" if container == AGGREGATOR else "256Mi"
        return self.resources.get(container, {"requests": {"cpu": "100m", "memory": memory}})

    def pull_policy_of(self, image: str) -> Object:
        """Return the fields to add to a container that runs this image."""
        is_ours = image in (self.images.aggregator, self.images.collaborator)
        if is_ours and self.pull_policy:
            return {"imagePullPolicy": self.pull_policy}
        return {}

    @property
    def overlay(self) -> Object:
        """The pod template that these settings amount to.

        On OpenShift it removes the user and group IDs, because the cluster assigns its own.
        """
        spec = {
            "imagePullSecrets": [{"name": name} for name in self.pull_secrets] or None,
            "securityContext": dict.fromkeys(FIXED_IDS, DELETE) if self.is_openshift else None,
        }
        return {"spec": spec}
