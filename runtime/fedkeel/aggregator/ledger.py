"""What each site last reported, for status."""

import logging
from collections import Counter

from fedkeel.rounds.tasks import Kind, Order, Outcome, Report

log = logging.getLogger(__name__)

_RESTARTS_IN_A_LOOP = 2


class Ledger:
    def __init__(self) -> None:
        self.latest: dict[str, Report] = {}
        self._problems: dict[tuple[str, Kind], Report] = {}
        self._left_at: dict[str, Order] = {}
        self._restarts: Counter[tuple[str, Kind]] = Counter()

    def left(self, site: str, open_orders: tuple[Order, ...]) -> None:
        self._left_at.pop(site, None)
        if open_orders:
            self._left_at[site] = open_orders[0]

    def restarted(self, site: str) -> None:
        """A process that dies reports nothing, so this is all that shows of a crash loop."""
        if order := self._left_at.pop(site, None):
            self._restarts[site, order.kind] += 1
            if self._restarts[site, order.kind] >= _RESTARTS_IN_A_LOOP:
                message = "its process keeps ending during this task, perhaps for lack of memory; see its log"
                self._problems[site, order.kind] = Report(order, Outcome.EXCEPTION, message=message)

    def enter(self, site: str, report: Report) -> None:
        order = report.order
        self.latest[site] = report
        if report.outcome.failed:
            text = f"{site} failed at {order} (attempt {order.attempt}): {report.message}"
            log.warning("%s", text, extra={"site": site, "round": order.round})
            self._problems[site, order.kind] = report
        elif report.outcome is not Outcome.ABORTED:
            # Any task that ends well shows that the learner has been built after all.
            for kind in (order.kind, Kind.CONFIGURE):
                self._problems.pop((site, kind), None)
                self._restarts.pop((site, kind), None)

    def lacks_room(self, site: str, order: Order) -> bool:
        return bool((report := self.latest.get(site)) and report.lacks_room and report.order == order)

    def problems(self) -> dict[str, Report]:
        """By site, a failure that no later task of its kind has made up for."""
        return {site: report for (site, _), report in self._problems.items()}
