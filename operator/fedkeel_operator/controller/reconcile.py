"""One pass over one Federation: read it, mend its children, write its status once, then post Events."""

import json
import logging
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta

from fedkeel.limits import MAX_MESSAGE_CHARS
from fedkeel.pki.authority import Authority
from fedkeel.pki.credentials import OBSERVER_NAME
from fedkeel.spec.loader import ManifestError, parse_federation
from fedkeel.spec.schema import API_VERSION, KIND
from fedkeel.status.live import FINAL_PHASES
from fedkeel_operator.controller import reporting
from fedkeel_operator.controller.api import Api, Refused
from fedkeel_operator.controller.children import (
    Children,
    NameTaken,
    has_condition,
    has_ended,
    waits_after_eviction,
)
from fedkeel_operator.controller.link import Link
from fedkeel_operator.controller.reporting import Finding
from fedkeel_operator.manifests import claims, names, network
from fedkeel_operator.manifests.jobs import MANIFEST_ANNOTATION, Workload, workloads
from fedkeel_operator.manifests.names import Object
from fedkeel_operator.manifests.status import FederationStatus, Images, StorageStatus

log = logging.getLogger(__name__)

RESYNC = timedelta(seconds=10)
"""How often the children that are not watched, all but Jobs, are looked at."""
_STRAGGLER_GRACE = timedelta(seconds=30)


@dataclass(frozen=True)
class Settings:
    images: Images
    linger_seconds: int


class Reconciler:
    """Losing what it holds between passes costs only time."""

    def __init__(
        self, api: Api, settings: Settings, namespace: str, name: str, wake: Callable[[], None]
    ) -> None:
        self._api = api
        self._settings = settings
        self._namespace = namespace
        self._name = name
        self._wake = wake
        self._link: Link | None = None
        self._uid = ""
        self._checked: tuple[int, datetime, Authority] | None = None
        self._started_jobs: set[str] = set()

    async def close(self) -> None:
        link, self._link = self._link, None
        if link:
            await link.close()

    async def reconcile(self, now: datetime) -> bool:
        """Return whether there is more to do even if nothing changes."""
        body = await self._api.get(KIND, self._namespace, self._name)
        if body is None or "deletionTimestamp" in body["metadata"]:
            return False
        if body["metadata"]["uid"] != self._uid:
            # A new Federation of the same name must not be given the old one's outcome.
            await self.close()
            self._uid, self._checked, self._started_jobs = body["metadata"]["uid"], None, set()
        generation = body["metadata"]["generation"]
        status = FederationStatus.model_validate(body.get("status", {}))
        try:
            federation = parse_federation(body)
        except ManifestError as error:
            trouble = Finding(reporting.INVALID_SPEC, str(error))
            await self._report(body, status, reporting.next_status(status, generation, None, trouble, now))
            return False
        children = Children(self._api, federation, now)
        jobs = await children.jobs()
        if not status.is_final_for(generation):
            status = await self._advance(body, status, children, jobs)
        return not status.is_final_for(generation) or await self._wind_down(children, jobs, status)

    async def _advance(
        self, body: Object, before: FederationStatus, children: Children, jobs: dict[str, Object]
    ) -> FederationStatus:
        federation = children.federation
        images = before.images or self._settings.images
        try:
            trouble = await self._mend(children, jobs, images, before.round)
        except (Refused, NameTaken) as error:
            trouble = Finding(reporting.CHILD_REFUSED, str(error))
        seen = self._link.status_for(federation.metadata.generation) if self._link else None
        after = reporting.next_status(before, federation.metadata.generation, seen, trouble, children.now)
        storage = StorageStatus(claim_name=claims.results_claim_name(federation))
        after = after.model_copy(update={"images": images, "storage": storage})
        await self._report(body, before, after)
        return after

    async def _mend(
        self, children: Children, jobs: dict[str, Object], images: Images, round: int
    ) -> Finding | None:
        federation, checked = children.federation, self._checked
        generation = federation.metadata.generation
        if checked and checked[0] == generation and children.now - checked[1] < RESYNC:
            resync, authority = False, checked[2]
        elif round and not await children.has_results():
            lost = f"Claim {claims.results_claim_name(federation)}, which held round {round}, is gone"
            return Finding(reporting.RESULTS_LOST, f"{lost}; restore it, or create the Federation anew")
        else:
            resync, authority = True, await children.ensure_authority()
            await children.apply_network()
            self._checked = generation, children.now, authority
        seen = (await self._connect(children, authority)).status_for(generation)
        is_training = seen is not None and seen.phase not in FINAL_PHASES
        unwanted, troubles = dict(jobs), []
        for workload in workloads(federation, authority, images, self._settings.linger_seconds):
            job = unwanted.pop(workload.job["metadata"]["name"], None)
            try:
                if job is None or (resync and not job.get("status", {}).get("ready")):
                    await children.ensure_mounted(workload, authority)
                troubles.append(await self._mend_job(children, workload, job, is_training))
            except (Refused, NameTaken) as error:
                troubles.append(Finding(reporting.CHILD_REFUSED, f"Cannot start {_who(workload)}: {error}"))
        for job in unwanted.values():
            await children.delete_job(job)
        return next(filter(None, troubles), None)

    async def _mend_job(
        self, children: Children, workload: Workload, job: Object | None, is_training: bool
    ) -> Finding | None:
        meta = workload.job["metadata"]
        if job is None:
            self._started_jobs.discard(meta["name"])
            await children.create_job(workload)
            return None
        if job.get("status", {}).get("active"):
            self._started_jobs.add(meta["name"])
        # The Job controller doubles its delay with every eviction, up to minutes. A new Job has no past.
        evicted = meta["name"] in self._started_jobs and waits_after_eviction(job)
        if evicted or children.needs_replacing(
            job, workload, run_goes_on=is_training or workload.site is None
        ):
            await children.vet_job(workload)
            await children.delete_job(job, keep_manifest=meta["annotations"].get(MANIFEST_ANNOTATION))
        elif has_condition(job, "Failed"):
            advice = f"see kubectl logs job/{meta['name']}, then delete the Job to try again"
            return Finding(reporting.JOB_FAILED, f"The Job of {_who(workload)} has failed; {advice}")
        return None

    async def _wind_down(self, children: Children, jobs: dict[str, Object], status: FederationStatus) -> bool:
        """The outcome is recorded, so the aggregator may go. Pods that never heard of the end are stopped."""
        running = {name: job for name, job in jobs.items() if not has_ended(job)}
        grace = timedelta(seconds=self._settings.linger_seconds) + _STRAGGLER_GRACE
        if children.now - reporting.ended_at(status) > grace:
            for job in running.values():
                await children.stop_job(job)
        elif names.aggregator_name(children.federation) in running:
            link = self._link or await self._connect(children, await children.ensure_authority())
            await link.release()
        return bool(running)

    async def _connect(self, children: Children, authority: Authority) -> Link:
        if self._link is None or self._link.authority != authority.certificate:
            await self.close()
            credentials = authority.issue_client(OBSERVER_NAME, children.now)
            self._link = Link(network.aggregator_address(children.federation), credentials, self._wake)
        return self._link

    async def _report(self, body: Object, before: FederationStatus, after: FederationStatus) -> None:
        if after == before:
            return
        # The UID keeps this from landing on a new Federation of the same name.
        identity = {key: body["metadata"][key] for key in ("name", "namespace", "uid")}
        kind = {"apiVersion": API_VERSION, "kind": KIND}
        await self._api.apply({**kind, "metadata": identity, "status": json.loads(after.to_json())}, "status")
        for event in reporting.events_for(before, after, body["spec"]["rounds"]):
            log.info("%s/%s: %s: %s", self._namespace, self._name, event.reason, event.message)
            await self._post(event, kind | identity)

    async def _post(self, event: reporting.Event, subject: Object) -> None:
        time = datetime.now().astimezone().isoformat(timespec="seconds")
        body = {
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {"generateName": f"{self._name}-", "namespace": self._namespace},
            "involvedObject": subject,
            "source": {"component": "fedkeel-operator"},
            "type": event.type,
            "reason": event.reason,
            "message": event.message[:MAX_MESSAGE_CHARS],
            "firstTimestamp": time,
            "lastTimestamp": time,
            "count": 1,
        }
        try:
            await self._api.create(body)
        except Refused as error:
            log.warning("%s/%s: cannot post an Event: %s", self._namespace, self._name, error)


def _who(workload: Workload) -> str:
    return f"site {workload.site}" if workload.site else "the aggregator"
