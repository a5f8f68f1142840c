"""How each site is doing, as far as status needs to know."""

import logging
from collections import Counter

from fedkeel.limits import MAX_NOTICES
from fedkeel.protocol.tasks import Kind, Order, Outcome, Report

log = logging.getLogger(__name__)

_RESTARTS_IN_A_LOOP = 2


class SiteHealth:
    """Remembers each site's latest report, and its failures that no success has followed yet."""

    def __init__(self) -> None:
        self.latest: dict[str, Report] = {}
        self.building: set[str] = set()
        """The sites whose last beat said that their learner is being built."""
        self.with_state: set[str] = set()
        """The sites that have reported saving state, even in a round that is not committed yet."""
        self._notices: dict[str, str] = {}
        """By a notice's text, the first site that sent it.

        One site is enough, because the others mostly run the same code and send the same notices.
        """
        self._problems: dict[tuple[str, Kind], Report] = {}
        self._left_during: dict[str, Order] = {}
        self._restarts: Counter[tuple[str, Kind]] = Counter()

    def left(self, site: str, open_orders: tuple[Order, ...]) -> None:
        self._left_during.pop(site, None)
        self.building.discard(site)
        if open_orders:
            self._left_during[site] = open_orders[0]

    def restarted(self, site: str) -> None:
        """Count a new process of this site.

        A process that dies reports nothing, so only this shows a crash loop.
        """
        order = self._left_during.pop(site, None)
        if order is None:
            return
        self._restarts[site, order.kind] += 1
        if self._restarts[site, order.kind] >= _RESTARTS_IN_A_LOOP:
            message = "its process keeps ending during this task, perhaps for lack of memory; see its log"
            self._problems[site, order.kind] = Report(order, Outcome.EXCEPTION, message=message)

    def beat(self, site: str, *, is_building: bool) -> bool:
        """Return whether the beat has changed anything."""
        was_building = site in self.building
        if is_building:
            self.building.add(site)
        else:
            self.building.discard(site)
        return is_building != was_building

    def record(self, site: str, report: Report) -> None:
        order = report.order
        self.latest[site] = report
        self.building.discard(site)
        if report.saved_state:
            self.with_state.add(site)
        for text in report.notices:
            if len(self._notices) < MAX_NOTICES:
                self._notices.setdefault(text, site)
        if report.outcome.failed:
            text = f"{site} failed at {order} (attempt {order.attempt}): {report.message}"
            log.warning("%s", text, extra={"site": site, "round": order.round})
            self._problems[site, order.kind] = report
        elif report.outcome is not Outcome.ABORTED:
            # Clear a failure to build the learner too, because this task shows that it has been built.
            for kind in (order.kind, Kind.CONFIGURE):
                self._problems.pop((site, kind), None)
                self._restarts.pop((site, kind), None)

    def notices(self) -> list[str]:
        return [f"{site}: {text}" for text, site in self._notices.items()]

    def has_full_disk(self, site: str, order: Order) -> bool:
        report = self.latest.get(site)
        return report is not None and report.is_disk_full and report.order == order

    def problems(self) -> dict[str, Report]:
        """By site, a failure after which no task of its kind has succeeded."""
        return {site: report for (site, _), report in self._problems.items()}
