"""Watches the Jobs that have no working pod: says why, and gets them one where Kubernetes would not.

Backing off is left to the Job controller, which doubles its delay with every pod that a Job loses, and never
forgets one. So a Job is replaced by a new one, which has no past, when a round has been committed since its
last loss. Until then it stays, and so do its failed pods.
"""

from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from fedkeel.status.live import RunStatus
from fedkeel_operator.controller import states
from fedkeel_operator.controller.children import OUTCOME_DELAY, Children
from fedkeel_operator.controller.diagnosis import EVICTED, PULL_FAILED, Cause, Diagnosis
from fedkeel_operator.controller.reporting import MAX_FINDINGS, Finding
from fedkeel_operator.controller.survey import Survey
from fedkeel_operator.manifests.names import Object

_SURVEY_LASTS = timedelta(seconds=4)
_LOSS_IS_NEWS = timedelta(seconds=60)
_QUICK_REPLACEMENTS = 3
"""Between two commits, for pods that were deleted or lost with their node."""
_SHORTEST_LIFE = timedelta(seconds=10)
"""Rounds may go on without a site that always crashes, and must not have it restarted without a pause."""
_LOST_AGAIN_PAUSE = timedelta(minutes=5)
"""A pod that tolerates every taint may be put on the dead node again."""
_KEEPS_LOSING = Cause(
    EVICTED,
    "keeps losing its pod",
    "see kubectl get events for what deletes or preempts it; a higher priorityClassName may help",
)


@dataclass
class _Past:
    """Of one site, or of the aggregator."""

    round: int
    """The last that was committed when it last lost a pod."""
    replacements: int = 0
    lost_pods: set[str] = field(default_factory=set)
    """Both count from that commit."""
    last_loss: tuple[Cause, datetime] | None = None
    started_job: str = ""
    """The UID of its Job, once that has had a pod."""
    settled_loss: str = ""
    """The version of its Job at which a missing pod was last looked into."""

    def losses(self, round: int) -> int:
        return max(len(self.lost_pods), self.replacements) if round == self.round else 0

    def news(self, round: int, now: datetime) -> Cause | None:
        """One loss is news for a while. Several stay so until a round is committed."""
        if self.last_loss and self.losses(round) < 2 and now - self.last_loss[1] >= _LOSS_IS_NEWS:
            self.last_loss = None
        return self.last_loss[0] if self.last_loss else None


@dataclass(frozen=True)
class Verdicts:
    findings: list[Finding]
    """Why Jobs have no working pod now."""
    earlier: list[Finding]
    """Of pods that were lost lately, and have been replaced."""
    cannot_pull: set[str]
    to_replace: dict[str, Object | None]
    """Jobs' UIDs, each with its last pod. One that has failed outlives the Job, and a live one is lost."""


class Recovery:
    """Losing what it holds between passes costs only time."""

    def __init__(self) -> None:
        self._pasts: dict[str | None, _Past] = {}
        self._causes: dict[str, Cause] = {}
        """By the UID of the Job."""
        self._surveyed_at: datetime | None = None

    async def tend(
        self, children: Children, jobs: list[Object], round: int, seen: RunStatus | None
    ) -> Verdicts:
        # The aggregator's comes first, because no site can work without it.
        jobs = sorted(jobs, key=lambda job: states.site_of(job) is not None)
        for job in jobs:
            # A first loss counts as the first since a commit.
            past = self._pasts.setdefault(states.site_of(job), _Past(round - 1))
            if states.is_queued(job):
                past.started_job = ""
            elif job.get("status", {}).get("active") or job.get("status", {}).get("failed"):
                past.started_job = job["metadata"]["uid"]
        suspects = [job for job in jobs if not (states.is_ready(job) or states.is_going(job))]
        is_due = not self._surveyed_at or children.now - self._surveyed_at >= _SURVEY_LASTS
        to_replace: dict[str, Object | None] = {}
        if suspects and (is_due or any(map(self._has_just_lost_its_pod, suspects))):
            survey, self._surveyed_at = await Survey.of(children, suspects), children.now
            await self._diagnose(Diagnosis(children.api, survey, children.now), suspects, round, children.now)
            for job in suspects:
                await _end_outlived_pods(children, survey.pods(job))
                if self._decide_to_replace(job, survey, round, seen, children.now):
                    to_replace[job["metadata"]["uid"]] = next(reversed(survey.pods(job)), None)
        causes = {job["metadata"]["uid"]: self._causes.get(job["metadata"]["uid"]) for job in suspects}
        self._causes = {uid: cause for uid, cause in causes.items() if cause}
        present = {states.site_of(job): self._causes.get(job["metadata"]["uid"]) for job in jobs}
        findings = [self._finding(site, cause, round) for site, cause in present.items() if cause]
        # A site has no Job for a moment while that is replaced.
        earlier = [
            self._finding(site, cause, round)
            for site, past in self._pasts.items()
            if not present.get(site) and (cause := past.news(round, children.now))
        ]
        cannot_pull = {uid for uid, cause in self._causes.items() if cause.reason == PULL_FAILED}
        return Verdicts(findings, earlier, cannot_pull, to_replace)

    def _has_just_lost_its_pod(self, job: Object) -> bool:
        past, meta = self._pasts[states.site_of(job)], job["metadata"]
        is_news = past.settled_loss != meta["resourceVersion"]
        return is_news and past.started_job == meta["uid"] and states.lacks_a_pod(job)

    async def _diagnose(self, diagnosis: Diagnosis, jobs: list[Object], round: int, now: datetime) -> None:
        """It stops at a few, because each may cost further calls."""
        self._causes = {}
        for job in jobs:
            if len(self._causes) < MAX_FINDINGS and (cause := await diagnosis.of(job)):
                self._causes[job["metadata"]["uid"]] = cause
                if cause.pod_uid:
                    self._pasts[states.site_of(job)].last_loss = cause, now

    def _decide_to_replace(
        self, job: Object, survey: Survey, round: int, seen: RunStatus | None, now: datetime
    ) -> bool:
        site, meta, age = states.site_of(job), job["metadata"], now - states.created_at(job)
        past, pods, lost = self._pasts[site], survey.pods(job), survey.lost_pod(job)
        is_without_a_pod = past.started_job == meta["uid"] and states.lacks_a_pod(job)
        if not (lost or (is_without_a_pod and not any(map(states.is_live, pods)))):
            return False
        if lost and ("nodeName" in job["spec"]["template"]["spec"] or _still_works(lost, seen)):
            return False
        failed = {pod["metadata"]["uid"] for pod in pods if states.has_failed(pod)}
        has_advanced = round > past.round and (not failed or age >= _SHORTEST_LIFE)
        if round > past.round:
            past.replacements, past.lost_pods = 0, set()
        past.round, past.settled_loss = round, meta["resourceVersion"]
        past.lost_pods |= {pods[-1]["metadata"]["uid"]} if pods else set()
        is_quick = past.replacements < _QUICK_REPLACEMENTS
        if lost:
            is_replaced = is_quick or age >= _LOST_AGAIN_PAUSE
        else:
            is_replaced = has_advanced or (is_quick and not failed)
        past.replacements += is_replaced
        if not pods:
            past.last_loss = None if is_replaced else (_KEEPS_LOSING, now)
        return is_replaced

    def _finding(self, site: str | None, cause: Cause, round: int) -> Finding:
        if cause.pod_uid and (losses := self._pasts[site].losses(round)) > 1:
            cause = replace(cause, detail=f"it has lost {losses} pods since round {round}; {cause.detail}")
        return cause.finding(site)


async def let_go_of_lost_pods(children: Children, jobs: list[Object]) -> None:
    """A Job that is being deleted waits for its pods, which never end if they are lost."""
    going = [job for job in jobs if states.is_going(job)]
    stuck = [
        job
        for job in going
        if children.now - datetime.fromisoformat(job["metadata"]["deletionTimestamp"]) >= _SURVEY_LASTS
    ]
    if stuck:
        survey = await Survey.of(children, stuck)
        for job in filter(survey.lost_pod, stuck):
            await children.abandon_job(job)


async def _end_outlived_pods(children: Children, pods: list[Object]) -> None:
    """With a deadline, the kubelet ends the sidecars, and the pod fails as it would have without them."""
    for pod in pods:
        if not (end := states.end_beside_a_sidecar(pod)) or pod["spec"].get("activeDeadlineSeconds") == 1:
            continue
        # A container that was told of the run's end may know of it before the operator does.
        if end["exitCode"] or children.now - datetime.fromisoformat(end["finishedAt"]) > OUTCOME_DELAY:
            await children.patch_pod(pod, {"spec": {"activeDeadlineSeconds": 1}})


def _still_works(pod: Object, seen: RunStatus | None) -> bool:
    """A pod may go on training while only its kubelet is away. Absent sites come first in the status."""
    if not seen or states.is_going(pod):
        return False
    if (name := states.site_of(pod)) is None:
        # The Service sends no new connection to a pod that is not ready.
        return False
    listed = {site.name: site.connected for site in seen.collaborators.sites}
    absent = seen.collaborators.total - seen.collaborators.connected
    return listed.get(name, absent == list(listed.values()).count(False))
