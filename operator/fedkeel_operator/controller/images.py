"""Annotates each site's pod with the digest of its image, so that the run's record can include it."""

from datetime import datetime, timedelta

from fedkeel.spec.schema import GROUP
from fedkeel_operator.controller import states
from fedkeel_operator.controller.children import Children
from fedkeel_operator.manifests.jobs import IMAGE_ANNOTATION
from fedkeel_operator.manifests.names import Object

_REMINDER = {"metadata": {"annotations": {f"{GROUP}/image-reminder": "sent"}}}
"""A second patch, which makes the kubelet write the pod's downward API files again.

A busy kubelet may miss the first change to a new pod until its next sync, a minute or more later.
"""
_REMINDER_DELAY = timedelta(seconds=3)


class ImageAnnotator:
    """Copies the image's digest from the status of each site's pod to an annotation that the pod can read.

    What it remembers between passes only saves time, so an operator that restarts can do without it.
    """

    def __init__(self) -> None:
        self._handled_job_versions: set[str] = set()
        self._reminders: list[tuple[datetime, Object]] = []
        """The pods that still need a reminder, each with the time when it is due, earliest first."""

    @property
    def next_pass(self) -> timedelta | None:
        """How soon a pass is needed to send a reminder, or None if none is pending."""
        return _REMINDER_DELAY if self._reminders else None

    async def annotate(self, children: Children, jobs: list[Object]) -> None:
        """Send the reminders that are due. List the pods only if a site's Job is ready and has changed."""
        await self._send_due_reminders(children)
        ready_versions = {
            job["metadata"]["resourceVersion"] for job in jobs if states.site_of(job) and states.is_ready(job)
        }
        if ready_versions - self._handled_job_versions:
            for pod in await children.pods():
                await self._annotate_pod(children, pod)
        self._handled_job_versions = ready_versions

    async def _send_due_reminders(self, children: Children) -> None:
        while self._reminders:
            due_at, pod = self._reminders[0]
            if due_at > children.now:
                return
            await children.patch_pod(pod, _REMINDER)
            # Remove the reminder only after the patch, so that it is sent again if the API server was busy.
            del self._reminders[0]

    async def _annotate_pod(self, children: Children, pod: Object) -> None:
        digest = states.our_container(pod).get("imageID", "").rpartition("@")[2]
        is_annotated = IMAGE_ANNOTATION in pod["metadata"].get("annotations", {})
        role = states.role_of(pod)
        reports_its_image = role.site and not role.is_other_pods
        if digest and reports_its_image and states.is_live(pod) and not is_annotated:
            await children.patch_pod(pod, {"metadata": {"annotations": {IMAGE_ANNOTATION: digest}}})
            self._reminders.append((children.now + _REMINDER_DELAY, pod))
