"""Tells each site's pod the digest of the image that it runs, so that the run's record can have it."""

from fedkeel_operator.controller import states
from fedkeel_operator.controller.children import Children
from fedkeel_operator.manifests.jobs import IMAGE_ANNOTATION
from fedkeel_operator.manifests.names import Object


class ImageNotes:
    """Losing what it holds between passes costs only time."""

    def __init__(self) -> None:
        self._noted_versions: set[str] = set()

    async def tend(self, children: Children, jobs: list[Object]) -> None:
        ready = {
            job["metadata"]["resourceVersion"] for job in jobs if states.site_of(job) and states.is_ready(job)
        }
        for pod in await children.pods() if ready - self._noted_versions else ():
            digest = states.our_container(pod).get("imageID", "").rpartition("@")[2]
            is_noted = IMAGE_ANNOTATION in pod["metadata"].get("annotations", {})
            if digest and states.site_of(pod) and states.is_live(pod) and not is_noted:
                await children.patch_pod(pod, {"metadata": {"annotations": {IMAGE_ANNOTATION: digest}}})
        self._noted_versions = ready
