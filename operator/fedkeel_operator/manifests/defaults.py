"""What the chart decides for every Federation's pods. A change reaches only Jobs that are made after it."""

from dataclasses import dataclass, field

from fedkeel_operator.manifests.names import Object
from fedkeel_operator.manifests.status import Images


@dataclass(frozen=True)
class Defaults:
    images: Images
    linger_seconds: int
    pull_secrets: tuple[str, ...] = ()
    resources: dict[str, Object] = field(default_factory=dict)
    """By container name."""
    log_format: str = "text"

    def resources_of(self, container: str) -> Object:
        return self.resources.get(container, {"requests": {"cpu": "100m", "memory": "256Mi"}})

    @property
    def overlay(self) -> Object:
        secrets = [{"name": name} for name in self.pull_secrets]
        return {"spec": {"imagePullSecrets": secrets}} if secrets else {}
