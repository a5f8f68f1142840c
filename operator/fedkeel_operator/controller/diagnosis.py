"""Finds out why a Job has no working pod, and says so in terms of the site."""

import contextlib
import re
from collections.abc import Iterable
from datetime import datetime, timedelta

from fedkeel.process import Exit
from fedkeel.text import printable
from fedkeel_operator.controller.api import Api
from fedkeel_operator.controller.reporting import CLAIM_UNBOUND, MAX_FINDINGS, Finding, who
from fedkeel_operator.manifests.names import FEDERATION_LABEL, SITE_LABEL, Object

PULL_FAILED = "ImagePullFailed"

_GRACE = timedelta(seconds=10)
"""A claim takes a moment to bind, and a volume to mount."""
_RECENT = timedelta(seconds=60)
_PULL_REASONS = ("ErrImagePull", "ErrImageNeverPull", "ImagePullBackOff", "InvalidImageName")
_DETAIL_CHARS = 300


class Diagnosis:
    def __init__(self, api: Api, namespace: str, federation: str, now: datetime) -> None:
        self._api = api
        self._namespace = namespace
        self._federation = federation
        self._now = now

    async def of(self, jobs: Iterable[Object]) -> dict[str, Finding]:
        """By the UID of the Job. It stops at a few, because each may cost further calls."""
        pods: dict[str, list[Object]] = {}
        for pod in await self._api.find("Pod", self._namespace, f"{FEDERATION_LABEL}={self._federation}"):
            if "deletionTimestamp" not in pod["metadata"]:
                for owner in pod["metadata"].get("ownerReferences", ()):
                    pods.setdefault(owner["uid"], []).append(pod)
        findings = {}
        for job in jobs:
            meta = job["metadata"]
            if cause := await self._cause(job, sorted(pods.get(meta["uid"], ()), key=_created_at)):
                reason, what, detail = cause
                detail = printable(" ".join(detail.split()))[:_DETAIL_CHARS]
                findings[meta["uid"]] = Finding(
                    reason, f"{who(meta['labels'].get(SITE_LABEL))} {what}: {detail}"
                )
            if len(findings) == MAX_FINDINGS:
                break
        return findings

    async def _cause(self, job: Object, pods: list[Object]) -> tuple[str, str, str] | None:
        live = [pod for pod in pods if pod["status"]["phase"] in ("Pending", "Running")]
        if live and live[-1]["status"]["phase"] == "Pending" and (cause := await self._why_pending(live[-1])):
            return cause
        is_stuck = not live and not job.get("status", {}).get("succeeded") and self._is_old(job)
        since = pods[-1]["metadata"]["creationTimestamp"] if pods else ""
        if is_stuck and (refusal := await self._warning(job, "FailedCreate", since=since)):
            # Each try names another pod, which would make a new message of the same refusal.
            refusal = re.sub(r'^Error creating: (pods "[^"]*" is forbidden: )?', "", refusal)
            return "QuotaExceeded" if "quota" in refusal else "PodRefused", "cannot have a pod", refusal
        failed = [pod for pod in pods if pod["status"]["phase"] == "Failed"]
        return self._why_ended(failed[-1], is_replaced=bool(live)) if failed else None

    async def _why_pending(self, pod: Object) -> tuple[str, str, str] | None:
        for container in _containers(pod):
            waiting = container["state"].get("waiting", {})
            detail = waiting.get("message") or waiting.get("reason", "")
            if waiting.get("reason") in _PULL_REASONS:
                return PULL_FAILED, f"cannot pull the image {container['image']}", detail
            if waiting.get("reason") in ("CreateContainerConfigError", "CreateContainerError"):
                return "ContainerNotCreated", "cannot start its container", detail
        if not self._is_old(pod):
            return None
        if pod["spec"].get("nodeName"):
            warning = await self._warning(pod, "FailedMount", "FailedAttachVolume", "FailedCreatePodSandBox")
            reason = "MountFailed" if "olume" in warning else "ContainerNotCreated"
            return (reason, "cannot start its pod", warning) if warning else None
        conditions = pod["status"].get("conditions", ())
        verdict = next((c.get("message", "") for c in conditions if c["type"] == "PodScheduled"), "")
        if not verdict or re.search("claim|persistent ?volume", verdict, re.IGNORECASE):
            for name, claim in await self._claims(pod):
                if claim is None or claim["status"].get("phase") != "Bound":
                    why = await self._warning(claim, "ProvisioningFailed") if claim else "it does not exist"
                    return CLAIM_UNBOUND, f"waits for the claim {name}", why or verdict or "it is not bound"
        return ("Unschedulable", "cannot be scheduled", verdict) if verdict else None

    def _why_ended(self, pod: Object, *, is_replaced: bool) -> tuple[str, str, str] | None:
        status, name = pod["status"], pod["metadata"]["name"]
        if any(
            c["type"] == "DisruptionTarget" and c["status"] == "True" for c in status.get("conditions", ())
        ):
            return None
        # A new site is turned away until the aggregator has restarted with its name.
        harmless = (0, Exit.TERMINATED, *((Exit.RETRY,) if SITE_LABEL in pod["metadata"]["labels"] else ()))
        for container in _containers(pod):
            end = container["state"].get("terminated")
            if not end or (end["exitCode"] in harmless and end.get("reason") != "OOMKilled"):
                continue
            with contextlib.suppress(TypeError):
                if is_replaced and self._now - datetime.fromisoformat(end.get("finishedAt")) > _RECENT:
                    return None
            if end.get("reason") == "OOMKilled":
                fix = f"raise the memory limit of container {container['name']} in its podTemplate"
                return "OutOfMemory", "was killed for lack of memory", fix
            last_words = end.get("message", "").strip().rpartition("\n")[2]
            return "Crashed", f"exited with code {end['exitCode']}", f"see kubectl logs {name}. {last_words}"
        return None

    async def _claims(self, pod: Object) -> list[tuple[str, Object | None]]:
        sources = (volume.get("persistentVolumeClaim") for volume in pod["spec"].get("volumes", ()))
        names = [source["claimName"] for source in sources if source]
        return [(name, await self._api.get("PersistentVolumeClaim", self._namespace, name)) for name in names]

    async def _warning(self, subject: Object, *reasons: str, since: str = "") -> str:
        fields = f"involvedObject.uid={subject['metadata']['uid']},type=Warning"
        events = [
            e for e in await self._api.find("Event", self._namespace, fields=fields) if e["reason"] in reasons
        ]
        newest = max(events, key=lambda event: event.get("lastTimestamp") or "", default={})
        if since and (newest.get("lastTimestamp") or "") <= since:
            return ""
        return str(newest.get("message", "")).removeprefix("(combined from similar events): ")

    def _is_old(self, child: Object) -> bool:
        return self._now - _created_at(child) > _GRACE


def _containers(pod: Object) -> list[Object]:
    return [*pod["status"].get("initContainerStatuses", ()), *pod["status"].get("containerStatuses", ())]


def _created_at(child: Object) -> datetime:
    return datetime.fromisoformat(child["metadata"]["creationTimestamp"])
