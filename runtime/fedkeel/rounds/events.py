"""The events that the round machine takes, and the effects that it gives back."""

from dataclasses import dataclass
from typing import Any

from fedkeel.aggregation.reduction import Reduction
from fedkeel.protocol.references import Reference
from fedkeel.protocol.tasks import Report
from fedkeel.rounds.endings import Ending
from fedkeel.rounds.workflow import Commit, Job


@dataclass(frozen=True)
class Started:
    """The aggregator is ready. `download` names what its last commit offers to the sites."""

    download: Reference | None = None


@dataclass(frozen=True)
class SiteJoined:
    """A site has connected.

    If it `builds_first`, it reports on building its learner before any other task.
    """

    site: str
    builds_first: bool = False


@dataclass(frozen=True)
class SiteLeft:
    """A site has no connection any more."""

    site: str


@dataclass(frozen=True)
class Reported:
    """A validated report has arrived, with all of its tensors."""

    site: str
    report: Report


@dataclass(frozen=True)
class Transferred:
    """Bytes have come from a site, or gone to one."""

    bytes_up: int = 0
    bytes_down: int = 0


@dataclass(frozen=True)
class DeadlinePassed:
    """The open phase's time has run out, for the first time or once more."""


@dataclass(frozen=True)
class JobDone:
    """The job of the last RunJob has returned this."""

    value: Any = None


@dataclass(frozen=True)
class Committed:
    """The last Commit is durable. `download` names what it offers to the sites."""

    download: Reference | None = None


@dataclass(frozen=True)
class Failed:
    """The aggregator has met an error that it cannot wait out."""

    ending: Ending


Event = (
    Started | SiteJoined | SiteLeft | Reported | Transferred | DeadlinePassed | JobDone | Committed | Failed
)


@dataclass(frozen=True)
class Reduce:
    """Give this site's upload to the round's reducer."""

    reduction: Reduction
    site: str
    report: Report


@dataclass(frozen=True)
class RunJob:
    """Run this job, and answer with JobDone."""

    job: Job


SlowEffect = Reduce | RunJob | Commit
"""Slow effects are carried out one at a time, in order. A Commit is answered with Committed."""


@dataclass(frozen=True)
class PhaseOpened:
    """There are new tasks, with a deadline of their own."""


@dataclass(frozen=True)
class PhaseClosed:
    """No task is open, and no deadline runs. `cut_off` names the sites whose tasks were still open."""

    cut_off: frozenset[str]


@dataclass(frozen=True)
class TasksChanged:
    """This site has to be sent a new assignment."""

    site: str


@dataclass(frozen=True)
class Recorded:
    """This report has been taken into account, so status and metrics may show it."""

    site: str
    report: Report


@dataclass(frozen=True)
class Ended:
    """The run is over."""

    ending: Ending


Effect = SlowEffect | PhaseOpened | PhaseClosed | TasksChanged | Recorded | Ended
