"""A phase is one exchange with the sites. A workflow describes it, and is told how it ended."""

from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from enum import Enum, auto

from fedkeel.aggregation.reduction import Reduction
from fedkeel.protocol.tasks import Kind, Order, Outcome, Report, Software
from fedkeel.rounds.scoring import site_result
from fedkeel.status.history import SiteResult, SoftwareUse


@dataclass(frozen=True)
class Quorum:
    """How many results of one kind of task a phase needs. By default it needs none."""

    to_close: int = 0
    """The phase does not close without its slower sites until it has this many results."""
    wanted: int = 0
    """A higher number that replaces `to_close`, for as long as this many results can still arrive."""
    to_succeed: int = 0
    """The phase fails as soon as fewer tasks than this can still end well."""
    needs_weight: bool = False
    """Whether a report with a weight of 0 is no result. It still counts as a task that ended well."""
    fails_after: Kind | None = None
    """Another kind of task, whose results may make a failure of this kind harmless.

    The phase does not fail until those tasks have ended, or it is overdue.
    """
    setting: str = "minResults"
    """The field of the manifest that `to_succeed` comes from, for messages."""


class Absent(Enum):
    """How long a phase waits for a site that is not connected."""

    AWAITED = auto()
    """As long as for any other site."""
    AWAITED_UNTIL_DEADLINE = auto()
    """After the deadline the phase closes if only absent sites are left, even without its quorum."""
    SKIPPED = auto()
    """Not at all."""


@dataclass(frozen=True)
class Pool:
    """Sites that a phase may ask for one kind of task.

    A pool can hold thousands of sites of which few are asked, so an order is made only when it is needed.
    """

    kind: Kind
    sites: Set[str]
    order_for: Callable[[str], Order]
    rank: Callable[[str], bytes] = str.encode
    """If only some of the sites are needed, those with the lowest rank are asked."""


@dataclass(frozen=True)
class Phase:
    """The sites' tasks, and the rules for when to stop waiting for them.

    A phase always closes once all of its tasks have ended. It closes sooner if it has its quorums, and either
    its deadline has passed or each kind of task has its `fraction` of results.
    """

    orders: Mapping[str, Sequence[Order]]
    """Each site's orders, first to last."""
    quorums: Mapping[Kind, Quorum] = field(default_factory=dict)
    fraction: float = 1
    deadlines: int = 1
    """How many times `participation.deadlineSeconds` has to pass before this phase is overdue."""
    absent: Absent = Absent.AWAITED
    optional: Pool | None = None
    """A task that a learner need not support. It comes before a site's other orders.

    A site that is known not to support it is excused: it is not asked, and counts as if it had said so again.
    """
    reserves: Pool | None = None
    """Further sites, which are asked when the others cannot make up the quorum."""
    reduction: Reduction | None = None
    """How the uploads are combined, if the phase has tasks that contribute."""
    cohort_json: str = ""
    """What the sites get with their MASK orders."""
    advice: str = ""
    """What status adds while the phase waits for a site that is not connected."""


@dataclass(frozen=True)
class Failure:
    """Too few tasks of one kind could still end well."""

    reports: Mapping[str, Report]
    """The failed tasks, by site in name order."""
    asked: int
    needed: int
    setting: str = "minResults"


@dataclass(frozen=True)
class PhaseResult:
    """How a phase ended, or how it stands so far."""

    reports: Mapping[Kind, Mapping[str, Report]]
    """The tasks that have ended, by site in name order. Once the phase has closed, that is all of them."""
    excused: Set[str]
    """The sites that were not asked for the phase's optional task. They have no report for it."""
    open_kinds: Set[Kind]
    failures: Mapping[Kind, Failure]
    present: Set[str]
    """The sites that are connected."""
    unbuilt: Set[str]
    """The sites that have joined, and have yet to build their learner."""
    bytes_up: int
    bytes_down: int

    def results(self, kind: Kind) -> dict[str, SiteResult]:
        """The reports of one kind, as the history records them."""
        return {site: site_result(report) for site, report in self.reports.get(kind, {}).items()}

    def software(self) -> list[SoftwareUse] | None:
        """What the sites whose tasks ended well have run, as the history records it."""
        users: dict[Software, set[str]] = {}
        for reports in self.reports.values():
            for site, report in reports.items():
                if report.outcome is Outcome.OK and report.software != Software():
                    users.setdefault(report.software, set()).add(site)
        uses = [
            SoftwareUse(
                code=used.code or None,
                image=used.image or None,
                device=used.device or None,
                sites=sorted(sites),
            )
            for used, sites in sorted(users.items())
        ]
        return uses or None
