"""What the chart decides for every Federation's pods. A change reaches only Jobs that are made after it."""

from dataclasses import dataclass, field
from typing import Literal

from fedkeel.spec.pods import FIXED_IDS
from fedkeel_operator.manifests.names import Object
from fedkeel_operator.manifests.pods import DELETE
from fedkeel_operator.manifests.status import Images

Isolation = Literal["none", "ingress", "egress"]
"""What NetworkPolicies limit: nothing, the ways in, or those and the sites' ways out."""


@dataclass(frozen=True)
class Defaults:
    images: Images
    linger_seconds: int
    pull_secrets: tuple[str, ...] = ()
    resources: dict[str, Object] = field(default_factory=dict)
    """By container name."""
    log_format: str = "text"
    pull_policy: str | None = None
    """For the chart's own images."""
    is_openshift: bool = False
    isolation: Isolation = "ingress"

    def resources_of(self, container: str) -> Object:
        return self.resources.get(container, {"requests": {"cpu": "100m", "memory": "256Mi"}})

    def pulling_of(self, image: str) -> Object:
        is_ours = image in (self.images.aggregator, self.images.collaborator)
        return {"imagePullPolicy": self.pull_policy} if is_ours and self.pull_policy else {}

    @property
    def overlay(self) -> Object:
        spec = {
            "imagePullSecrets": [{"name": name} for name in self.pull_secrets] or None,
            "securityContext": dict.fromkeys(FIXED_IDS, DELETE) if self.is_openshift else None,
        }
        return {"spec": spec}
