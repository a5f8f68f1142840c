"""What each site last reported, for status."""

import logging

from fedkeel.rounds.tasks import Kind, Outcome, Report

log = logging.getLogger(__name__)


class Ledger:
    def __init__(self) -> None:
        self.latest: dict[str, Report] = {}
        self._problems: dict[tuple[str, Kind], Report] = {}

    def enter(self, site: str, report: Report) -> None:
        order = report.order
        self.latest[site] = report
        if report.outcome.failed:
            log.warning("%s failed at %s (attempt %d): %s", site, order, order.attempt, report.message)
            self._problems[site, order.kind] = report
        elif report.outcome is not Outcome.ABORTED:
            # Any task that ends well shows that the learner has been built after all.
            for kind in (order.kind, Kind.CONFIGURE):
                self._problems.pop((site, kind), None)

    def problems(self) -> dict[str, Report]:
        """By site, a failure that no later task of its kind has made up for."""
        return {site: report for (site, _), report in self._problems.items()}
