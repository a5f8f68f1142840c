"""What is stored of a phase once its cohort has been chosen."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Self

from fedkeel.protocol.cohorts import Cohort
from fedkeel.protocol.references import Reference
from fedkeel.protocol.tasks import Kind, Outcome, Report
from fedkeel.rounds.phase import PhaseResult
from fedkeel.status.history import Record

_LEFT_OUT = "the result was left out, because the other sites are bound to a cohort without this one"


class Seal(Record):
    """A cohort, and everything that the workflow will be told about the phase in which it was found."""

    cohort: Cohort
    input: Reference | None
    """The model or the question that the members have worked on."""
    reports: dict[Kind, dict[str, Report]]
    excused: list[str]
    bytes_up: int
    bytes_down: int

    @classmethod
    def of(cls, cohort: Cohort, kind: Kind, result: PhaseResult) -> Self:
        reports = {each: dict(by_site) for each, by_site in result.reports.items()}
        reports[kind] = _as_they_count(reports[kind], cohort)
        return cls(
            cohort=cohort,
            input=reports[kind][cohort.entries[0].site].order.input,
            reports=reports,
            excused=sorted(result.excused),
            bytes_up=result.bytes_up,
            bytes_down=result.bytes_down,
        )

    def result(self, bytes_up: int = 0, bytes_down: int = 0) -> PhaseResult:
        """Return the phase's result, with these bytes added to its own."""
        return PhaseResult(
            reports=self.reports,
            excused=set(self.excused),
            open_kinds=frozenset(),
            failures={},
            present=frozenset(),
            unbuilt=frozenset(),
            bytes_up=self.bytes_up + bytes_up,
            bytes_down=self.bytes_down + bytes_down,
        )


def left_out_of(reports: Mapping[str, Report]) -> frozenset[str]:
    """Return the sites whose results a seal has left out."""
    return frozenset(site for site, report in reports.items() if report.message == _LEFT_OUT)


def _as_they_count(reports: Mapping[str, Report], cohort: Cohort) -> dict[str, Report]:
    """Drop the offers, and record as late each result that would have counted but is not in the cohort."""
    members = set(cohort.members)
    counted = {}
    for site, report in reports.items():
        is_result = report.offer and (report.offer.sums or report.weight)
        if is_result and site not in members:
            counted[site] = Report(report.order, Outcome.LATE, message=_LEFT_OUT)
        else:
            counted[site] = replace(report, offer=None)
    return counted
