"""Every transition of a run, for any workflow.

The driver feeds in events, and carries out the effects that come back. Whenever something has been completed,
the machine asks the workflow what comes next:

    in the state   when                            the machine calls
    NEW            Started                         Workflow.resume
    ASKING         an event lets the phase close   Stage.after_phase
    WORKING        JobDone                         Stage.after_job
    COMMITTING     Committed                       Workflow.resume

Each call may give any of the four answers that `rounds/workflow.py` defines. The answer sets the next state:

    the answer   leads to
    Exchange     ASKING
    Work         WORKING
    Commit       COMMITTING
    Ending       SUCCEEDED or FAILED

The event Failed leads to FAILED from every state. That includes SUCCEEDED, because writing the result files
may still fail.

Tasks are open only in ASKING. When a phase closes early, its open tasks vanish, which makes their sites abort
them. Nothing of a round is visible before its commit, so a machine that starts from the last commit carries
on as if nothing had happened. Uploads are reduced in the order of site names, so the order of their arrival
cannot affect the result.
"""

from collections.abc import Callable, Mapping, Set
from dataclasses import replace
from enum import Enum, auto
from typing import Any

from fedkeel.aggregation.reduction import Reduction
from fedkeel.protocol.tasks import Kind, Order, Outcome, Report, Verdict
from fedkeel.rounds.endings import Ending
from fedkeel.rounds.events import (
    Committed,
    DeadlinePassed,
    Effect,
    Ended,
    Event,
    Failed,
    JobDone,
    PhaseClosed,
    PhaseOpened,
    Recorded,
    Reduce,
    Reported,
    RunJob,
    SiteJoined,
    SiteLeft,
    Started,
    TasksChanged,
    Transferred,
)
from fedkeel.rounds.open_tasks import OpenTasks
from fedkeel.rounds.phase import Phase
from fedkeel.rounds.presence import Presence
from fedkeel.rounds.progress import Progress
from fedkeel.rounds.site_records import SiteRecords
from fedkeel.rounds.workflow import (
    Checkpoint,
    Commit,
    Exchange,
    Next,
    Setup,
    Stage,
    Work,
    Workflow,
    WorkflowStatus,
)

_CONFIGURE = Order(Kind.CONFIGURE, 0)


class State(Enum):
    """Where a run is. The module's docstring shows how the states follow one another."""

    NEW = auto()
    ASKING = auto()
    WORKING = auto()
    COMMITTING = auto()
    SUCCEEDED = auto()
    FAILED = auto()


class IllegalEvent(RuntimeError):
    """The driver has sent an event that cannot happen in this state. No site can cause this."""


class RoundMachine:
    """Runs a workflow.

    `stored` is the progress at the last commit, or None for a new run. `state_in_pods` names the sites that
    lose their state when their pod is replaced.
    """

    def __init__(
        self, workflow: Workflow, setup: Setup, stored: Progress | None, state_in_pods: Set[str] = frozenset()
    ) -> None:
        self._workflow = workflow
        self._setup = setup
        self._presence = Presence()
        self._records = SiteRecords(setup.sites, state_in_pods)
        self.state = State.NEW
        self.progress: Progress | None = None
        """The run's progress at the last commit, or None before the first commit."""
        if stored:
            self.progress = self._records.apply_resets(stored)
            self._records.epsilons.update(stored.line.site_epsilons or {})
        self.step: Exchange | Work | Commit | None = None
        """The workflow's last answer, which the machine is carrying out."""
        self.title = "Starting"
        self.ending: Ending | None = None
        self._tasks = OpenTasks(Phase({}), max_attempts=1, unsupported={})
        self._is_phase_new = False
        self._asked_since_commit: frozenset[Kind] = frozenset()
        self._counted: dict[tuple[str, Kind], Order] = {}
        """By site and kind, the last order that was counted. It identifies repeated reports."""
        self._cut_off: dict[str, int] = {}
        """By site, the last round that closed without its update or its answer."""
        self._now = 0.0
        self._round_began_at = 0.0

    def handle(self, event: Event, now: float) -> list[Effect]:
        """Take one event. `now` is in seconds, from any origin."""
        transition = _TRANSITIONS[self.state].get(type(event))
        if transition is None:
            raise IllegalEvent(f"{type(event).__name__} cannot happen in the state {self.state.name}")
        self._now = now
        effects = transition(self, event)
        # Review each new phase at once. It may be over already, as when all of its sites are absent.
        while self.state is State.ASKING and self._is_phase_new:
            self._is_phase_new = False
            a_kind_has_ended = any(map(self._tasks.has_ended, self._tasks.kinds))
            effects += self._review(consult_workflow=a_kind_has_ended)
        return effects

    def orders_for(self, site: str) -> tuple[Order, ...]:
        """Return the site's open orders, first to last."""
        if self.state is not State.ASKING:
            return ()
        return tuple(self._tasks.open.get(site, ()))

    @property
    def busy_sites(self) -> Set[str]:
        """The sites that have an open order."""
        if self.state is not State.ASKING:
            return frozenset()
        return self._tasks.open.keys()

    def assignment_for(self, site: str) -> tuple[Order, ...]:
        """Return the site's assignment: its open orders, after CONFIGURE if it has not built its learner."""
        if site in self._presence.unbuilt:
            return (_CONFIGURE, *self.orders_for(site))
        return self.orders_for(site)

    def verdict(self, site: str, report: Report) -> Verdict:
        """Say whether this report would be counted, is a duplicate or is late. Nothing is recorded."""
        order = report.order
        if report.outcome is Outcome.ABORTED:
            return Verdict.LATE
        if order.kind is Kind.CONFIGURE or order in self.orders_for(site):
            return Verdict.COUNTED
        if self._counted.get((site, order.kind)) == order:
            return Verdict.DUPLICATE
        return Verdict.LATE

    def was_cut_off(self, site: str, order: Order) -> bool:
        """Whether this round, or a later one, has closed without the site's contribution."""
        return order.round <= self._cut_off.get(site, 0)

    @property
    def phase(self) -> Phase:
        """The phase that is open, or else the last one."""
        return self._tasks.phase

    @property
    def reduction(self) -> Reduction | None:
        return self._tasks.phase.reduction

    @property
    def overdue_shortfall(self) -> int:
        """How many missing results keep the phase open past its deadline."""
        if self.state is State.ASKING and self._tasks.is_overdue:
            return self._tasks.shortfall()
        return 0

    @property
    def site_epsilons(self) -> Mapping[str, float]:
        """Under Record privacy, what each site has spent, as of its newest report."""
        return self._records.epsilons

    def workflow_status(self) -> WorkflowStatus:
        """Return the workflow's part of the status: the best model, epsilon and warnings."""
        has_ended = self.ending is not None
        status = self._workflow.status(self._setup, self.progress, self._asked_since_commit, has_ended)
        if self.site_epsilons:
            return replace(status, epsilon=max(self.site_epsilons.values()))
        return status

    def _on_start(self, event: Started) -> list[Effect]:
        self._round_began_at = self._now
        last = Checkpoint(self.progress, event.download) if self.progress else None
        return self._follow(self._workflow.resume(self._setup, last))

    def _on_job_done(self, event: JobDone) -> list[Effect]:
        return self._follow(self._stage().after_job(self._setup, event.value))

    def _on_committed(self, event: Committed) -> list[Effect]:
        if not isinstance(self.step, Commit):
            raise IllegalEvent("no commit is under way")
        self.progress = self.step.progress
        self._asked_since_commit = frozenset()
        return self._follow(self._workflow.resume(self._setup, Checkpoint(self.progress, event.download)))

    def _on_failure(self, event: Failed) -> list[Effect]:
        return self._follow(event.ending)

    def _on_join(self, event: SiteJoined) -> list[Effect]:
        self._presence.join(event.site, builds_first=event.builds_first)
        return []

    def _on_leave(self, event: SiteLeft) -> list[Effect]:
        self._presence.leave(event.site)
        return self._review() if self.state is State.ASKING else []

    def _on_transfer(self, event: Transferred) -> list[Effect]:
        self._tasks.bytes_up += event.bytes_up
        self._tasks.bytes_down += event.bytes_down
        return []

    def _on_deadline(self, event: DeadlinePassed) -> list[Effect]:
        self._tasks.deadlines_passed += 1
        return self._review(consult_workflow=True)

    def _on_report(self, event: Reported) -> list[Effect]:
        site = event.site
        report = event.report
        kind = report.order.kind
        # Privacy is spent even by a task whose result does not count.
        if report.epsilon is not None and self._setup.spec.record_privacy:
            self._records.note_epsilon(site, report.epsilon)
        # A CONFIGURE report or an aborted task ends none of the phase's tasks, so any state accepts it.
        if kind is Kind.CONFIGURE or report.outcome is Outcome.ABORTED:
            if kind is Kind.CONFIGURE:
                self._presence.unbuilt.discard(site)
            self._records.note(site, report)
            return _recorded(site, report)
        if self.verdict(site, report) is not Verdict.COUNTED:
            return []
        if report.lacks_method:
            self._presence.note_unsupported(site, kind)
        self._counted[site, kind] = report.order
        self._tasks.record(site, report)
        self._records.note(site, report)
        return _recorded(site, report) + self._review(consult_workflow=self._tasks.has_ended(kind))

    def _ignore(self, event: Event) -> list[Effect]:
        return []

    def _follow(self, answer: Next) -> list[Effect]:
        """Enter the state that the workflow's answer leads to."""
        match answer:
            case Exchange(phase, stage):
                self._enter(State.ASKING, answer, stage.title(self._setup))
                return self._open(phase)
            case Work(job, stage):
                self._enter(State.WORKING, answer, stage.title(self._setup))
                return [RunJob(job)]
            case Commit():
                commit = replace(answer, progress=self._completed(answer.progress))
                self._enter(State.COMMITTING, commit, self.title)
                return [commit]
            case Ending():
                self._enter(State.SUCCEEDED if answer.succeeded else State.FAILED, None, self.title)
                self.ending = answer
                return [Ended(answer)]

    def _enter(self, state: State, step: Exchange | Work | Commit | None, title: str) -> None:
        self.state = state
        self.step = step
        self.title = title

    def _stage(self) -> Stage:
        if not isinstance(self.step, Exchange | Work):
            raise IllegalEvent("neither a phase nor a job is under way")
        return self.step.stage

    def _open(self, phase: Phase) -> list[Effect]:
        self._tasks = OpenTasks(phase, self._setup.spec.learner.max_attempts, self._presence.unsupported)
        self._is_phase_new = True
        self._asked_since_commit |= self._tasks.kinds
        return [PhaseOpened()]

    def _review(self, *, consult_workflow: bool = False) -> list[Effect]:
        """Skip absent sites, ask reserve sites if needed, reduce what is ready, and close a finished phase.

        With `consult_workflow`, the workflow may also close a phase that its own rules would keep open.
        """
        tasks = self._tasks
        present = self._presence.present
        unbuilt = self._presence.unbuilt
        tasks.skip_absent_sites(present)
        effects: list[Effect] = [TasksChanged(site) for site in tasks.call_up_reserves(present)]
        failures = tasks.failures()
        is_over = bool(failures) or self._may_close()
        if not is_over and consult_workflow:
            is_over = self._stage().has_seen_enough(self._setup, tasks.result(failures, present, unbuilt))
        if not is_over:
            return effects + self._reduce_what_is_ready()

        self._note_who_is_cut_off()
        effects.append(PhaseClosed(cut_off=frozenset(tasks.open)))
        tasks.close(present, unbuilt)
        if not failures:
            effects += self._reduce_what_is_ready()
        result = tasks.result(failures, present, unbuilt)
        return effects + self._follow(self._stage().after_phase(self._setup, result))

    def _may_close(self) -> bool:
        tasks = self._tasks
        present = self._presence.present
        if not tasks.may_close(present):
            return False
        if not tasks.open:
            return True
        return not self._stage().needs_more(self._setup, tasks.result({}, present, self._presence.unbuilt))

    def _reduce_what_is_ready(self) -> list[Effect]:
        if self.reduction is None:
            return []
        return [Reduce(self.reduction, site, report) for site, report in self._tasks.release_contributions()]

    def _note_who_is_cut_off(self) -> None:
        for site, orders in self._tasks.open.items():
            for order in orders:
                if order.kind.contributes:
                    self._cut_off[site] = order.round

    def _completed(self, proposed: Progress) -> Progress:
        """Add the round's duration and the sites' records to the progress that a workflow commits."""
        if self.progress is None or proposed.round > self.progress.round:
            # The time spent committing counts towards the next round, because a commit cannot record its own
            # duration in itself.
            seconds = round(self._now - self._round_began_at, 6)
            self._round_began_at = self._now
            proposed = replace(proposed, line=proposed.line.model_copy(update={"seconds": seconds}))
        return self._records.add_to(proposed, self.progress)


def _recorded(site: str, report: Report) -> list[Effect]:
    # After a failure or an abort, send the site a new assignment. The reply to its report does not say
    # whether it has to try again.
    if report.outcome.failed or report.outcome is Outcome.ABORTED:
        return [Recorded(site, report), TasksChanged(site)]
    return [Recorded(site, report)]


_Transitions = dict[type[Event], Callable[[RoundMachine, Any], list[Effect]]]

_ALWAYS: _Transitions = {
    SiteJoined: RoundMachine._on_join,
    SiteLeft: RoundMachine._on_leave,
    Reported: RoundMachine._on_report,
    Transferred: RoundMachine._on_transfer,
    Failed: RoundMachine._on_failure,
}
_TRANSITIONS: dict[State, _Transitions] = {
    State.NEW: {**_ALWAYS, Started: RoundMachine._on_start},
    State.ASKING: {**_ALWAYS, DeadlinePassed: RoundMachine._on_deadline},
    State.WORKING: {**_ALWAYS, JobDone: RoundMachine._on_job_done},
    State.COMMITTING: {**_ALWAYS, Committed: RoundMachine._on_committed},
    State.SUCCEEDED: _ALWAYS,
    # A failed run ignores further failures, and the results of work that was under way when it failed.
    State.FAILED: {**_ALWAYS, **dict.fromkeys((Failed, JobDone, Committed), RoundMachine._ignore)},
}
