"""Examines the Jobs that have no working pod: says why, and decides which of them to replace.

A Job has lost its pod if that pod has failed, has been deleted or is stranded. A stranded pod still counts
as live, but its node is dead or it is stuck terminating.

The Job controller doubles its back-off with each failed pod, and never resets it. The operator resets it
by replacing the Job, if a round has been committed since the Job's previous loss. Otherwise the Job stays,
and so do its failed pods.

A pod that was deleted or is stranded is not at fault, so its Job is replaced a few times even without a
commit.

The Job of a site's other pods has several places, and is replaced whole when any of them loses its pod.
That costs no training, because the site's command has to start again on every pod anyway.

A Survey holds the Jobs' pods. From it, a Diagnosis gives a Cause for each Job. A Finding is that cause as
the status shows it. The Assessment holds the findings and the decisions of one pass.
"""

from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta

from fedkeel.status.live import RunStatus
from fedkeel_operator.controller import states
from fedkeel_operator.controller.children import OUTCOME_DELAY, Children
from fedkeel_operator.controller.diagnosis import EVICTED, PULL_FAILED, Cause, Diagnosis
from fedkeel_operator.controller.reporting import MAX_FINDINGS, Finding
from fedkeel_operator.controller.states import Role
from fedkeel_operator.controller.survey import Survey, with_pods_recounted
from fedkeel_operator.manifests.names import Object

_SURVEY_INTERVAL = timedelta(seconds=4)
_SINGLE_LOSS_REPORTED_FOR = timedelta(seconds=60)
_QUICK_REPLACEMENTS = 3
"""How often between two commits a Job is replaced at once, if its pod was deleted or stranded."""
_MIN_AGE_AFTER_FAILURE = timedelta(seconds=10)
"""A younger Job with a failed pod is not replaced.

Other sites may keep committing rounds while one site always crashes. Without this minimum age, each commit
would restart that site at once.
"""
_STRANDED_AGAIN_PAUSE = timedelta(minutes=5)
"""The time between replacements for stranded pods, once the quick ones are used up.

A pod that tolerates every taint may be put on the dead node again and again.
"""
_KEEPS_LOSING = Cause(
    EVICTED,
    "keeps losing its pod",
    "see kubectl get events for what deletes or preempts it; a higher priorityClassName may help",
)


@dataclass
class _PodHistory:
    """The pods that one role has lost. It spans the Jobs that replace each other."""

    round: int
    """The last committed round at the time of the latest loss."""
    replacements: int = 0
    """How often the Job has been replaced since that round's commit."""
    lost_pods: set[str] = field(default_factory=set)
    """The UIDs of the pods that were lost since that round's commit."""
    last_loss: tuple[Cause, datetime] | None = None
    started_job_uid: str = ""
    """The UID of the Job, once it has had its pods. A Job that is still starting has lost nothing."""
    handled_job_version: str = ""
    """The Job's resourceVersion when a missing pod was last dealt with."""

    def losses(self, round: int) -> int:
        """Count the pods that were lost since the commit of `round`."""
        if round != self.round:
            return 0
        return max(len(self.lost_pods), self.replacements)

    def loss_to_report(self, round: int, now: datetime) -> Cause | None:
        """Return the cause of the latest loss for the status to show, and forget it once it has expired.

        A loss shows for a minute. Repeated losses go on showing until the next commit.
        """
        if self.last_loss is None:
            return None
        cause, lost_at = self.last_loss
        if self.losses(round) < 2 and now - lost_at >= _SINGLE_LOSS_REPORTED_FOR:
            self.last_loss = None
            return None
        return cause

    def is_missing_its_pod(self, job: Object) -> bool:
        return self.started_job_uid == _uid(job) and states.lacks_a_pod(job)


@dataclass(frozen=True)
class Assessment:
    """What one pass has found out about a run's Jobs, and which of them it should replace."""

    findings: list[Finding]
    """Why Jobs have no working pod now."""
    recent_losses: list[Finding]
    """The causes of recent losses, for the sites and the aggregator that are not in `findings`."""
    cannot_pull: set[str]
    """The UIDs of the Jobs whose pod cannot pull an image."""
    to_replace: dict[str, Object | None]
    """The UID of each Job to replace, with the pod that it has lost, if that still exists.

    If that pod has failed, it is kept for its log. If it has not ended, it is stranded.
    """


class Recovery:
    """Assesses one run's Jobs in each pass, and counts the pods that they lose.

    The counts only pace the replacements, so an operator that restarts can begin again from zero.
    """

    def __init__(self) -> None:
        self._histories: dict[Role, _PodHistory] = {}
        self._causes: dict[str, Cause] = {}
        """The latest diagnosis of each Job that is not ready, by the Job's UID."""
        self._surveyed_at: datetime | None = None

    async def assess(
        self, children: Children, jobs: list[Object], round: int, aggregator_status: RunStatus | None
    ) -> Assessment:
        """Find out why Jobs are not ready, and which to replace. `round` is the last committed round."""
        jobs = sorted(jobs, key=_causes_first)
        for job in jobs:
            self._track(job, round)
        jobs = await with_pods_recounted(children, jobs)
        unready = [job for job in jobs if not (states.is_ready(job) or states.is_being_deleted(job))]
        to_replace: dict[str, Object | None] = {}
        if unready and self._needs_survey(unready, children.now):
            to_replace = await self._examine(children, unready, round, aggregator_status)
        unready_uids = set(map(_uid, unready))
        self._causes = {uid: cause for uid, cause in self._causes.items() if uid in unready_uids}

        cause_by_role = {states.role_of(job): self._causes.get(_uid(job)) for job in jobs}
        findings = [self._finding(role, cause, round) for role, cause in cause_by_role.items() if cause]
        recent_losses = []
        # Loop over the histories, not the Jobs, because a site briefly has no Job during a replacement.
        for role, history in self._histories.items():
            if cause_by_role.get(role):
                continue
            if loss := history.loss_to_report(round, children.now):
                recent_losses.append(self._finding(role, loss, round))
        cannot_pull = {uid for uid, cause in self._causes.items() if cause.reason == PULL_FAILED}
        return Assessment(findings, recent_losses, cannot_pull, to_replace)

    def _track(self, job: Object, round: int) -> None:
        # A history starts one round back, so that the first loss counts as the first since a commit.
        history = self._histories.setdefault(states.role_of(job), _PodHistory(round - 1))
        status = job.get("status", {})
        if states.is_queued(job):
            history.started_job_uid = ""
        elif status.get("active", 0) >= states.pods_wanted(job) or status.get("failed"):
            history.started_job_uid = _uid(job)

    def _needs_survey(self, unready: list[Object], now: datetime) -> bool:
        if not self._surveyed_at or now - self._surveyed_at >= _SURVEY_INTERVAL:
            return True
        return any(map(self._has_just_lost_its_pod, unready))

    def _has_just_lost_its_pod(self, job: Object) -> bool:
        history = self._histories[states.role_of(job)]
        has_changed = history.handled_job_version != job["metadata"]["resourceVersion"]
        return has_changed and history.is_missing_its_pod(job)

    async def _examine(
        self, children: Children, jobs: list[Object], round: int, aggregator_status: RunStatus | None
    ) -> dict[str, Object | None]:
        """Survey and diagnose the Jobs' pods, and return `Assessment.to_replace`."""
        survey = await Survey.of(children, jobs)
        self._surveyed_at = children.now
        await self._diagnose(Diagnosis(children.api, survey, children.now), jobs, children.now)
        to_replace = {}
        for job in jobs:
            await _end_pods_held_by_sidecars(children, survey.pods(job))
            if self._decide_to_replace(job, survey, round, aggregator_status, children.now):
                to_replace[_uid(job)] = _lost_pod(job, survey)
        return to_replace

    async def _diagnose(self, diagnosis: Diagnosis, jobs: list[Object], now: datetime) -> None:
        """Find as many causes as the status can show, and no more, because each may take API calls."""
        self._causes = {}
        for job in jobs:
            if len(self._causes) >= MAX_FINDINGS:
                return
            if cause := await diagnosis.of(job):
                self._causes[_uid(job)] = cause
                if cause.pod_uid:
                    self._histories[states.role_of(job)].last_loss = (cause, now)

    def _decide_to_replace(
        self, job: Object, survey: Survey, round: int, aggregator_status: RunStatus | None, now: datetime
    ) -> bool:
        """If the Job has lost its pod, record that loss and say whether to replace the Job."""
        history = self._histories[states.role_of(job)]
        stranded = survey.stranded_pod(job)
        if stranded:
            is_pinned_to_node = "nodeName" in job["spec"]["template"]["spec"]
            if is_pinned_to_node or _still_works(stranded, aggregator_status):
                return False
        elif not history.is_missing_its_pod(job) or survey.is_full(job):
            return False

        has_new_commit = round > history.round
        if has_new_commit:
            history.replacements = 0
            history.lost_pods = set()
        history.round = round
        history.handled_job_version = job["metadata"]["resourceVersion"]
        lost_pod = _lost_pod(job, survey)
        if lost_pod:
            history.lost_pods.add(_uid(lost_pod))

        age = now - states.created_at(job)
        has_quick_replacement = history.replacements < _QUICK_REPLACEMENTS
        if stranded:
            should_replace = has_quick_replacement or age >= _STRANDED_AGAIN_PAUSE
        elif any(map(states.has_failed, survey.ended_pods(job))):
            should_replace = has_new_commit and age >= _MIN_AGE_AFTER_FAILURE
        else:
            should_replace = has_quick_replacement
        if should_replace:
            history.replacements += 1
        if not lost_pod:
            # Report a deleted pod only once the quick replacements are used up. It leaves nothing to
            # diagnose, and a single deletion is no problem.
            history.last_loss = None if should_replace else (_KEEPS_LOSING, now)
        return should_replace

    def _finding(self, role: Role, cause: Cause, round: int) -> Finding:
        losses = self._histories[role].losses(round)
        if cause.pod_uid and losses > 1:
            cause = replace(cause, detail=f"it has lost {losses} pods since round {round}; {cause.detail}")
        return cause.finding(role.site)


async def abandon_jobs_with_stranded_pods(children: Children, jobs: list[Object]) -> None:
    """Finish deleting the Jobs that wait for a stranded pod to end, which it never will."""
    waiting = [job for job in jobs if _deletion_is_slow(job, children.now)]
    if not waiting:
        return
    survey = await Survey.of(children, waiting)
    for job in waiting:
        if survey.stranded_pod(job):
            await children.abandon_job(job)


def _causes_first(job: Object) -> tuple[bool, bool]:
    """Order Jobs by who waits for whom: sites wait for the aggregator, and a first pod for the others."""
    role = states.role_of(job)
    return role.site is not None, not role.is_other_pods


def _lost_pod(job: Object, survey: Survey) -> Object | None:
    """Return the Job's stranded pod, or else the newest that has ended. A deleted pod may have gone."""
    if stranded := survey.stranded_pod(job):
        return stranded
    ended = survey.ended_pods(job)
    return ended[-1] if ended else None


def _deletion_is_slow(job: Object, now: datetime) -> bool:
    if not states.is_being_deleted(job):
        return False
    return now - datetime.fromisoformat(job["metadata"]["deletionTimestamp"]) >= _SURVEY_INTERVAL


async def _end_pods_held_by_sidecars(children: Children, pods: list[Object]) -> None:
    """Set a deadline on each pod in which only sidecars still run.

    The kubelet then ends the sidecars, and the pod fails as it would have without them.
    """
    for pod in pods:
        end = states.exit_masked_by_sidecar(pod)
        if not end or pod["spec"].get("activeDeadlineSeconds") == 1:
            continue
        # After exit code 0, wait OUTCOME_DELAY before failing the pod. The run may have ended without the
        # operator knowing yet.
        has_crashed = end["exitCode"] != 0
        if has_crashed or children.now - datetime.fromisoformat(end["finishedAt"]) > OUTCOME_DELAY:
            await children.patch_pod(pod, {"spec": {"activeDeadlineSeconds": 1}})


def _still_works(pod: Object, aggregator_status: RunStatus | None) -> bool:
    """Say whether a stranded pod is a site that is still connected to the aggregator.

    A site may go on training if only its node's kubelet is unreachable.
    """
    if not aggregator_status or states.is_being_deleted(pod):
        return False
    if states.role_of(pod).is_other_pods:
        # The site's connection says nothing about these pods, because only its first pod has one.
        return False
    name = states.site_of(pod)
    if name is None:
        # A stranded aggregator never counts as working.
        # Its pod is not ready, so the Service sends it no new connections.
        return False
    collaborators = aggregator_status.collaborators
    is_connected = {site.name: site.connected for site in collaborators.sites}
    if name in is_connected:
        return is_connected[name]
    # The status lists only some sites, disconnected ones first. An unlisted site is connected if every
    # disconnected site is listed.
    absent = collaborators.total - collaborators.connected
    listed_absent = list(is_connected.values()).count(False)
    return listed_absent == absent


def _uid(child: Object) -> str:
    return str(child["metadata"]["uid"])
