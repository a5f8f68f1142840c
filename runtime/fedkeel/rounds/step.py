"""The bookkeeping of one step: which tasks are open, and how the others ended."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from fedkeel.rounds.tasks import Kind, Order, Outcome, Report
from fedkeel.status.history import SiteResult


class Step:
    def __init__(self, orders: Mapping[str, Sequence[Order]], max_attempts: int) -> None:
        self._max_attempts = max_attempts
        self.open = {site: list(wanted) for site, wanted in orders.items() if wanted}
        self.reports: dict[Kind, dict[str, Report]] = {kind: {} for kind in Kind}
        self._asked = {
            kind: sorted(site for site in orders if any(order.kind is kind for order in orders[site]))
            for kind in Kind
        }
        self._released = 0
        self.bytes_up = 0
        self.bytes_down = 0

    def record(self, site: str, report: Report) -> None:
        """Settle the report's task, or reopen it as the next attempt."""
        order, orders = report.order, self.open[site]
        if report.outcome.failed and order.attempt < self._max_attempts:
            orders[orders.index(order)] = replace(order, attempt=order.attempt + 1)
            return
        self.reports[order.kind][site] = report
        orders.remove(order)
        if not orders:
            del self.open[site]

    def release_updates(self) -> Iterator[tuple[str, Report]]:
        """Yield, once each, the updates that no site earlier in name order can still precede."""
        sites, reports = self._asked[Kind.TRAIN], self.reports[Kind.TRAIN]
        while self._released < len(sites) and (site := sites[self._released]) in reports:
            self._released += 1
            if reports[site].weight > 0:
                yield site, reports[site]

    def failures_if_hopeless(self, kind: Kind) -> list[tuple[str, Report]]:
        """The failed reports, in name order, if every task of this kind has ended and none succeeded."""
        reports = self.reports[kind]
        if len(reports) < len(self._asked[kind]) or any(r.outcome is Outcome.OK for r in reports.values()):
            return []
        return [(site, reports[site]) for site in sorted(reports) if reports[site].outcome.failed]

    def results(self, kind: Kind) -> dict[str, SiteResult]:
        return {
            site: SiteResult(
                outcome=report.outcome,
                weight=report.weight,
                metrics=dict(report.metrics),
                attempts=report.order.attempt,
                message=report.message or None,
            )
            for site, report in sorted(self.reports[kind].items())
        }
