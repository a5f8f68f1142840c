"""What sites say outside a step's tasks. It goes into the history line that is finished next."""

from fedkeel.protocol.tasks import Kind, Outcome, Report
from fedkeel.rounds.step import site_result
from fedkeel.status.history import HistoryLine, SiteResult


class Notes:
    def __init__(self) -> None:
        self._configured: dict[str, SiteResult] = {}
        self._aborted: dict[str, int] = {}

    def take(self, site: str, report: Report) -> None:
        if report.order.kind is Kind.CONFIGURE:
            self._configured[site] = site_result(report)
        elif report.order.kind is Kind.TRAIN and report.outcome is Outcome.ABORTED:
            self._aborted[site] = report.order.round

    def added_to(self, line: HistoryLine) -> HistoryLine:
        sites = dict(line.sites)
        for site, round in self._aborted.items():
            result = sites.get(site, {}).get("train")
            if round == line.round and result and result.outcome == Outcome.LATE:
                aborted = result.model_copy(update={"outcome": Outcome.ABORTED})
                sites[site] = {**sites[site], "train": aborted}
        return line.model_copy(
            update={"sites": sites, "share_config": dict(sorted(self._configured.items())) or None}
        )

    def written(self) -> None:
        self._configured.clear()
