"""What a workflow is, as the round machine sees it.

A workflow decides, and does nothing itself. Each of its answers is one of four things:

    Exchange   give the sites these tasks, and tell this stage how the phase ended
    Work       have the aggregator do this job, and give this stage what the job returned
    Commit     store this, and then call `resume`
    Ending     the run is over

`resume` is called after every commit, exactly as it is after a restart. It gets only what was committed, so a
workflow cannot depend on anything that a crash would lose. Between commits, the workflow's place is a Stage:
plain data, with methods that give the next answer.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Mapping, Sequence, Set
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, ClassVar

from fedkeel.protocol.cohorts import Step
from fedkeel.protocol.references import Reference
from fedkeel.protocol.tasks import Kind
from fedkeel.rounds.artefacts import Content
from fedkeel.rounds.endings import Ending
from fedkeel.rounds.phase import Phase, PhaseResult
from fedkeel.rounds.progress import Progress
from fedkeel.rounds.selection import Roles
from fedkeel.spec.members import Member, members
from fedkeel.spec.schema import FederationSpec
from fedkeel.status.history import Best


@dataclass(frozen=True)
class Setup:
    """What stays the same for as long as an aggregator runs."""

    spec: FederationSpec
    sample_secretly: Callable[[Collection[str], float], set[str]]
    """Samples each of the sites independently with the given probability, from a secret source."""
    sealed: Set[Step] = frozenset()
    """The masked exchanges whose cohort was sealed before this aggregator started."""

    @cached_property
    def sites(self) -> dict[str, Member]:
        return members(self.spec)

    @cached_property
    def roles(self) -> Roles:
        return Roles.of(self.sites)


@dataclass(frozen=True)
class Checkpoint:
    """A commit, as a workflow gets it back."""

    progress: Progress
    download: Reference | None
    """Names the artefact that the commit offers to the sites."""


class Job:
    """Work for the aggregator. `workflows/jobs.py` has the kinds."""

    activity: ClassVar[str] = "saving"
    """What status says while the job runs."""


class Stage(ABC):
    """A workflow's place between two commits.

    A subclass is a frozen dataclass, and has the methods it needs.
    """

    @abstractmethod
    def title(self, setup: Setup) -> str:
        """How status names this stage, such as "Round 2 of 5"."""

    def after_phase(self, setup: Setup, result: PhaseResult) -> "Next":
        raise NotImplementedError

    def after_job(self, setup: Setup, value: Any) -> "Next":
        raise NotImplementedError

    def has_seen_enough(self, setup: Setup, so_far: PhaseResult) -> bool:
        """Whether to close a phase that its own rules keep open.

        The machine asks when the last task of one kind ends, and whenever a deadline passes.
        """
        return False

    def needs_more(self, setup: Setup, so_far: PhaseResult) -> bool:
        """Whether to wait for the open tasks of a phase that its own rules would close."""
        return False


@dataclass(frozen=True)
class Exchange:
    """Open a phase."""

    phase: Phase
    stage: Stage


@dataclass(frozen=True)
class Work:
    """Run a job."""

    job: Job
    stage: Stage


@dataclass(frozen=True)
class Commit:
    """Store the run's progress and these artefacts in one step.

    Artefacts that it does not name are dropped, unless they are `lasting`.
    """

    progress: Progress
    artefacts: Mapping[str, Content] = field(default_factory=dict)
    optional: Set[str] = frozenset()
    """The artefacts whose damage does not make the run fall back to an earlier commit."""
    lasting: Set[str] = frozenset()
    """The artefacts that every later commit keeps too, with the result files that they supply."""
    download: str | None = None
    """The artefact that sites download for the tasks that follow: the newest model, or a Tree."""
    result_files: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """By file name, the artefacts that can supply it.

    The first of them that exists supplies the file. If none exists, the file is removed.
    """


Next = Exchange | Work | Commit | Ending


@dataclass(frozen=True)
class Damage:
    """What a store had lost when it was opened."""

    artefacts: Set[str]
    """The optional artefacts of the newest whole commit that are damaged."""
    later_rounds: int
    """How many rounds the later, damaged commits may have published to the sites."""


@dataclass(frozen=True)
class WorkflowStatus:
    """What a workflow adds to the run's status."""

    best: Best | None = None
    epsilon: float | None = None
    warnings: Sequence[str] = ()
    doubts_about_best: Sequence[str] = ()
    """Further warnings, which are shown beside the best model too."""


class Workflow(ABC):
    """One kind of run. It has no state of its own: that is in its commits and its stages."""

    result_files: Mapping[str, str] = {}
    """The files that a run may leave beside its history, each with a few words on what it holds."""

    @abstractmethod
    def resume(self, setup: Setup, last: Checkpoint | None) -> Next:
        """Say what follows the last commit, or what comes first if there is none."""

    def repair(self, setup: Setup, progress: Progress, damage: Damage) -> Progress:
        """Return the progress to go on from after damage to the store."""
        return progress

    def status(
        self, setup: Setup, progress: Progress | None, asked: Set[Kind], has_ended: bool
    ) -> WorkflowStatus:
        """Return the workflow's part of the run's status.

        `asked` has the kinds of task that have been sent out since the last commit.
        """
        return WorkflowStatus()
