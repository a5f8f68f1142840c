"""The bookkeeping of one step: which tasks are open, how the others ended, and whether it may close."""

from bisect import insort
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from dataclasses import replace

from fedkeel.limits import MAX_MESSAGE_CHARS
from fedkeel.protocol.tasks import Kind, Order, Outcome, Report, Software
from fedkeel.spec.participation import share_rounded_up
from fedkeel.spec.schema import FederationSpec
from fedkeel.status.history import NOT_FINITE, SiteResult, SoftwareUse


class Step:
    def __init__(
        self,
        orders: Mapping[str, Sequence[Order]],
        spec: FederationSpec,
        reserves: Mapping[str, Order] | None = None,
        expected_updates: float = 0,
    ) -> None:
        self.expected_updates = expected_updates
        """Under Central privacy, the mean size of the sample."""
        self._spec = spec
        self._reserves = dict(reserves or {})
        self.open = {site: list(wanted) for site, wanted in orders.items() if wanted}
        self.reports: dict[Kind, dict[str, Report]] = {kind: {} for kind in Kind}
        self._asked = {
            kind: sorted(site for site in orders if any(order.kind is kind for order in orders[site]))
            for kind in Kind
        }
        self._outcomes: Counter[tuple[Kind, Outcome]] = Counter()
        self._updates = 0
        """Those with a weight. Sites with no data answer first, and must not close a round by themselves."""
        self._released = 0
        self.called_up: list[str] = []
        """Reserves that have a task, and have yet to be told."""
        self.deadlines_passed = 0
        self.closed = False
        self.bytes_up = 0
        self.bytes_down = 0

    @property
    def overdue(self) -> bool:
        return self.deadlines_passed > 0

    def record(self, site: str, report: Report) -> None:
        """Settle the report's task, or reopen it as the next attempt."""
        order, orders = report.order, self.open[site]
        if report.outcome.failed and order.attempt < self._spec.learner.max_attempts:
            orders[orders.index(order)] = replace(order, attempt=order.attempt + 1)
            return
        self.reports[order.kind][site] = report
        self._outcomes[order.kind, report.outcome] += 1
        self._updates += order.kind is Kind.TRAIN and report.weight > 0
        orders.remove(order)
        if not orders:
            del self.open[site]

    def release_updates(self) -> Iterator[tuple[str, Report]]:
        """Yield, once each, the updates that no site earlier in name order can still precede."""
        if self._reserves and self.shortfall():
            return
        sites, reports = self._asked[Kind.TRAIN], self.reports[Kind.TRAIN]
        while self._released < len(sites) and (site := sites[self._released]) in reports:
            self._released += 1
            if reports[site].weight > 0:
                yield site, reports[site]

    def has_ended(self, kind: Kind) -> bool:
        return len(self.reports[kind]) == len(self._asked[kind])

    def shortfall(self) -> int:
        """How many more results it takes before the step may close without the rest."""
        if not self._asked[Kind.TRAIN]:
            return max(0, 1 - self._answers(Kind.EVALUATE))
        enough, for_krum = self._spec.participation.min_results, self._spec.aggregation.updates_to_compare
        # Closing with too few for Krum would only waste the round, unless it is lost already.
        if self._updates + self._waiting(Kind.TRAIN) + len(self._reserves) >= for_krum:
            enough = max(enough, for_krum)
        return max(0, enough - self._updates)

    def call_up_reserves(self, present: Set[str]) -> None:
        """Ask more sites to train, if those asked gave nothing or, past the deadline, are absent."""
        if not self._reserves or self.closed:
            return
        lacking = self.shortfall() - self._waiting(Kind.TRAIN)
        able = list(self._reserves)
        if self.overdue:
            working = sum(orders[-1].kind is Kind.TRAIN for s, orders in self.open.items() if s in present)
            lacking = max(lacking, min(self.shortfall() - working, len(present & set(able))))
            able.sort(key=lambda site: site not in present)
        for site in able[: max(0, lacking)]:
            self.open.setdefault(site, []).append(self._reserves.pop(site))
            insort(self._asked[Kind.TRAIN], site)
            self.called_up.append(site)

    def is_due(self, present: Set[str]) -> bool:
        if self.closed or not self.open:
            return not self.closed
        if self.overdue and not self._asked[Kind.TRAIN] and present.isdisjoint(self.open):
            # A run that is fully trained does not wait for scorers that are gone.
            return True
        fraction = self._spec.participation.close_at_fraction
        # Scores and updates each need their share, or quick trainers would always cut off a holdout site.
        # Any answer stands for a score, because a learner need not evaluate.
        counts = {Kind.TRAIN: self._updates, Kind.EVALUATE: self._answers(Kind.EVALUATE)}
        have_shares = all(n >= share_rounded_up(fraction, n + self._waiting(k)) for k, n in counts.items())
        return not self.shortfall() and (self.overdue or have_shares)

    def close(self, present: Set[str], unbuilt: Set[str]) -> None:
        """What is still open is late."""
        reason = "at its deadline" if self.overdue else "at closeAtFraction"
        late = f"the task was late, and the round closed {reason}"
        self.give_up_on(self.open.keys() - present, f"{late}: the site was not connected")
        self.give_up_on(self.open.keys() & unbuilt, f"{late}: the site had not yet built its learner")
        self.give_up_on(list(self.open), late)
        self.closed = True

    def give_up_on(self, sites: Iterable[str], message: str) -> None:
        for site in sites:
            for order in self.open.pop(site):
                self.reports[order.kind][site] = Report(order, Outcome.LATE, message=message)

    def failures_if_hopeless(self, kind: Kind) -> list[tuple[str, Report]]:
        """The failed reports, in name order, if too few tasks of this kind can still succeed."""
        reports = self.reports[kind]
        needed = self._spec.participation.min_results if kind is Kind.TRAIN else 1
        if self._answers(kind) + self._waiting(kind) >= needed:
            return []
        return [(site, reports[site]) for site in sorted(reports) if reports[site].outcome.failed]

    def asked(self, kind: Kind) -> int:
        return len(self._asked[kind])

    def results(self, kind: Kind) -> dict[str, SiteResult]:
        return {site: site_result(report) for site, report in sorted(self.reports[kind].items())}

    def tuned_results(self) -> dict[str, SiteResult]:
        return {site: site_result(r.tuned) for site, r in sorted(self.reports[Kind.TRAIN].items()) if r.tuned}

    def software(self) -> list[SoftwareUse]:
        """What the sites whose tasks ended well have run."""
        users: dict[Software, set[str]] = {}
        for reports in self.reports.values():
            for site, report in reports.items():
                if report.outcome is Outcome.OK and report.software != Software():
                    users.setdefault(report.software, set()).add(site)
        return [
            SoftwareUse(**{part: text or None for part, text in vars(used).items()}, sites=sorted(sites))
            for used, sites in sorted(users.items())
        ]

    def _answers(self, kind: Kind) -> int:
        return self._outcomes[kind, Outcome.OK] + self._outcomes[kind, Outcome.UNSUPPORTED]

    def _waiting(self, kind: Kind) -> int:
        return len(self._asked[kind]) - len(self.reports[kind])


def site_result(report: Report) -> SiteResult:
    remarks = [report.message] if report.message else []
    if report.not_finite:
        remarks.append(f"{NOT_FINITE}{', '.join(report.not_finite)}"[:MAX_MESSAGE_CHARS])
    return SiteResult(
        outcome=report.outcome,
        weight=report.weight,
        metrics=dict(report.metrics),
        attempts=report.order.attempt,
        message="; ".join(remarks) or None,
        not_finite=list(report.not_finite) or None,
    )
