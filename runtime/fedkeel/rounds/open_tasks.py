"""The bookkeeping of the phase that is under way: which tasks are open, and whether the phase may close."""

from bisect import insort
from collections.abc import Iterable, Iterator, Mapping, Set
from dataclasses import dataclass, field, replace
from functools import cached_property

from fedkeel.protocol.tasks import Kind, Order, Outcome, Report
from fedkeel.rounds.phase import Absent, Failure, Phase, PhaseResult, Pool, Quorum
from fedkeel.spec.participation import share_rounded_up


@dataclass
class _Tally:
    """The tasks of one kind."""

    quorum: Quorum
    asked: list[str] = field(default_factory=list)
    """The sites, in name order."""
    reports: dict[str, Report] = field(default_factory=dict)
    excused: int = 0
    """How many sites were not asked, because they are known not to support the task."""
    ended_well: int = 0
    results: int = 0
    released: int = 0
    """How many sites at the start of `asked` have been passed to the reducer, or skipped by it."""
    arrived: list[str] = field(default_factory=list)
    """The sites that have ended their task. `released` counts these if their order does not matter."""

    @property
    def waiting(self) -> int:
        return len(self.asked) - len(self.reports)

    def is_result(self, report: Report) -> bool:
        if self.quorum.needs_weight:
            return report.weight > 0
        return _ended_well(report)


class _Reserves:
    """The reserve sites that have not been asked. Most phases ask none, so they are ranked only on demand."""

    def __init__(self, pool: Pool) -> None:
        self.kind = pool.kind
        self._pool = pool
        self._count = len(pool.sites)

    def __len__(self) -> int:
        return self._count

    @cached_property
    def ranked(self) -> list[str]:
        return sorted(self._pool.sites, key=self._pool.rank)

    def take(self, site: str) -> Order:
        self.ranked.remove(site)
        self._count -= 1
        return self._pool.order_for(site)


class OpenTasks:
    """Counts a phase's reports, and judges them by the phase's rules. The machine acts on what it finds.

    `unsupported` has, by kind of task, the sites that are known not to support it.
    """

    def __init__(self, phase: Phase, max_attempts: int, unsupported: Mapping[Kind, Set[str]]) -> None:
        self.phase = phase
        self.open = {site: list(orders) for site, orders in phase.orders.items() if orders}
        self.deadlines_passed = 0
        self.bytes_up = 0
        self.bytes_down = 0
        self._max_attempts = max_attempts
        self._reserves = _Reserves(phase.reserves) if phase.reserves else None
        self._tallies: dict[Kind, _Tally] = {}
        self._excused: Set[str] = frozenset()
        if phase.optional and phase.optional.sites:
            self._open_optional(phase.optional, unsupported.get(phase.optional.kind, frozenset()))
        for site in sorted(self.open):
            for order in self.open[site]:
                self._tally(order.kind).asked.append(site)

    @property
    def kinds(self) -> Set[Kind]:
        return self._tallies.keys()

    @property
    def is_overdue(self) -> bool:
        return self.deadlines_passed >= self.phase.deadlines

    def has_ended(self, kind: Kind) -> bool:
        return kind not in self._tallies or not self._tallies[kind].waiting

    def record(self, site: str, report: Report) -> None:
        """End the report's task. If it failed and has attempts left, open it again as the next attempt."""
        order = report.order
        orders = self.open[site]
        if report.outcome.failed and order.attempt < self._max_attempts:
            orders[orders.index(order)] = replace(order, attempt=order.attempt + 1)
            return
        tally = self._tallies[order.kind]
        tally.reports[site] = report
        tally.arrived.append(site)
        if _ended_well(report):
            tally.ended_well += 1
        if tally.is_result(report):
            tally.results += 1
        orders.remove(order)
        if not orders:
            del self.open[site]

    def shortfall(self) -> int:
        """How many more results the phase needs before it may close without the rest."""
        return sum(self._shortfall(kind) for kind in self._tallies)

    def call_up_reserves(self, present: Set[str]) -> list[str]:
        """Ask reserve sites if the sites that were asked gave no result, or are absent past the deadline.

        Return the sites that this call has asked.
        """
        reserves = self._reserves
        if not reserves:
            return []
        kind = reserves.kind
        shortfall = self._shortfall(kind)
        lacking = shortfall - self._tally(kind).waiting
        if not shortfall or (lacking <= 0 and not self.is_overdue):
            return []
        candidates = list(reserves.ranked)
        if self.is_overdue:
            working = [
                site for site, orders in self.open.items() if site in present and orders[-1].kind is kind
            ]
            at_hand = [site for site in candidates if site in present]
            lacking = max(lacking, min(shortfall - len(working), len(at_hand)))
            candidates.sort(key=lambda site: site not in present)
        called = candidates[: max(0, lacking)]
        for site in called:
            self.open.setdefault(site, []).append(reserves.take(site))
            insort(self._tallies[kind].asked, site)
        return called

    def release_contributions(self) -> Iterator[tuple[str, Report]]:
        """Yield each result that is ready to be combined, once.

        A result is ready when no site that comes earlier by name can still deliver one, or at once if
        the rule takes them in any order.
        """
        # Release nothing while a reserve site may still be asked, because its name could come first.
        if self.open and self._reserves and self.shortfall():
            return
        in_any_order = self.phase.reduction and self.phase.reduction.in_any_order
        for kind, tally in self._tallies.items():
            sites = tally.arrived if in_any_order else tally.asked
            while (kind.contributes or kind is Kind.MASK) and tally.released < len(sites):
                site = sites[tally.released]
                if site not in tally.reports:
                    break
                tally.released += 1
                if tally.is_result(tally.reports[site]):
                    yield site, tally.reports[site]

    def failures(self) -> dict[Kind, Failure]:
        """The kinds of which too few tasks can still end well."""
        found = {}
        for kind, tally in self._tallies.items():
            quorum = tally.quorum
            if tally.ended_well + tally.waiting >= quorum.to_succeed:
                continue
            if quorum.fails_after and not self.has_ended(quorum.fails_after) and not self.is_overdue:
                continue
            failed = {site: report for site, report in sorted(tally.reports.items()) if report.outcome.failed}
            if failed:
                asked = len(tally.asked) + tally.excused
                found[kind] = Failure(failed, asked, quorum.to_succeed, quorum.setting)
        return found

    def may_close(self, present: Set[str]) -> bool:
        if not self.open:
            return True
        gives_up_on_absent = self.is_overdue and self.phase.absent is Absent.AWAITED_UNTIL_DEADLINE
        if gives_up_on_absent and present.isdisjoint(self.open):
            return True
        if self.shortfall():
            return False
        # Each kind needs its own share. Otherwise quick trainers would cut off a site that only evaluates.
        return self.is_overdue or all(map(self._has_its_share, self._tallies.values()))

    def skip_absent_sites(self, present: Set[str]) -> None:
        if self.phase.absent is Absent.SKIPPED:
            self._record_as_late(self.open.keys() - present, "the site was not connected")

    def close(self, present: Set[str], unbuilt: Set[str]) -> None:
        """Record every task that is still open as late, with the likeliest cause."""
        moment = "at its deadline" if self.deadlines_passed else "at closeAtFraction"
        late = f"the task was late, and the round closed {moment}"
        self._record_as_late(self.open.keys() - present, f"{late}: the site was not connected")
        self._record_as_late(self.open.keys() & unbuilt, f"{late}: the site had not yet built its learner")
        self._record_as_late(list(self.open), late)

    def result(self, failures: dict[Kind, Failure], present: Set[str], unbuilt: Set[str]) -> PhaseResult:
        return PhaseResult(
            reports={kind: dict(sorted(tally.reports.items())) for kind, tally in self._tallies.items()},
            excused=self._excused,
            open_kinds={kind for kind, tally in self._tallies.items() if tally.waiting},
            failures=failures,
            present=frozenset(present),
            unbuilt=frozenset(unbuilt),
            bytes_up=self.bytes_up,
            bytes_down=self.bytes_down,
        )

    def _open_optional(self, pool: Pool, unsupported: Set[str]) -> None:
        asked = pool.sites - unsupported
        for site in asked:
            self.open.setdefault(site, []).insert(0, pool.order_for(site))
        self._excused = pool.sites - asked
        tally = self._tally(pool.kind)
        tally.excused = len(self._excused)
        tally.ended_well = tally.excused
        if not tally.quorum.needs_weight:
            tally.results = tally.excused

    def _tally(self, kind: Kind) -> _Tally:
        if kind not in self._tallies:
            self._tallies[kind] = _Tally(self.phase.quorums.get(kind, Quorum()))
        return self._tallies[kind]

    def _shortfall(self, kind: Kind) -> int:
        tally = self._tally(kind)
        needed = tally.quorum.to_close
        if tally.results + tally.waiting + len(self._reserves or ()) >= tally.quorum.wanted:
            needed = max(needed, tally.quorum.wanted)
        return max(0, needed - tally.results)

    def _has_its_share(self, tally: _Tally) -> bool:
        """Whether `fraction` of the tasks have a result. Tasks that ended without one are not counted."""
        return tally.results >= share_rounded_up(self.phase.fraction, tally.results + tally.waiting)

    def _record_as_late(self, sites: Iterable[str], message: str) -> None:
        for site in sites:
            for order in self.open.pop(site):
                self._tallies[order.kind].reports[site] = Report(order, Outcome.LATE, message=message)


def _ended_well(report: Report) -> bool:
    """Whether the task did not fail. UNSUPPORTED is no failure, because a learner need not evaluate."""
    return report.outcome in (Outcome.OK, Outcome.UNSUPPORTED)
