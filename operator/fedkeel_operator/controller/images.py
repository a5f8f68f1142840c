"""Tells each site's pod the digest of the image that it runs, so that the run's record can have it."""

from datetime import datetime, timedelta

from fedkeel.spec.schema import GROUP
from fedkeel_operator.controller import states
from fedkeel_operator.controller.children import Children
from fedkeel_operator.manifests.jobs import IMAGE_ANNOTATION
from fedkeel_operator.manifests.names import Object

_REMINDER = {"metadata": {"annotations": {f"{GROUP}/image-reminder": "sent"}}}
"""A busy kubelet may miss a change to a new pod until its next sync, a minute or more later.

Any further change makes it write the pod's files again.
"""
_REMINDER_DELAY = timedelta(seconds=3)


class ImageNotes:
    """Losing what it holds between passes costs only time."""

    def __init__(self) -> None:
        self._noted_versions: set[str] = set()
        self._reminders: list[tuple[datetime, Object]] = []
        """Each has its time and its pod, and the earliest is first."""

    @property
    def next_pass(self) -> timedelta | None:
        """How soon it needs one, if it does."""
        return _REMINDER_DELAY if self._reminders else None

    async def tend(self, children: Children, jobs: list[Object]) -> None:
        while self._reminders and self._reminders[0][0] <= children.now:
            _, pod = self._reminders[0]
            await children.patch_pod(pod, _REMINDER)
            del self._reminders[0]
        ready = {
            job["metadata"]["resourceVersion"] for job in jobs if states.site_of(job) and states.is_ready(job)
        }
        for pod in await children.pods() if ready - self._noted_versions else ():
            digest = states.our_container(pod).get("imageID", "").rpartition("@")[2]
            is_noted = IMAGE_ANNOTATION in pod["metadata"].get("annotations", {})
            if digest and states.site_of(pod) and states.is_live(pod) and not is_noted:
                await children.patch_pod(pod, {"metadata": {"annotations": {IMAGE_ANNOTATION: digest}}})
                self._reminders.append((children.now + _REMINDER_DELAY, pod))
        self._noted_versions = ready
