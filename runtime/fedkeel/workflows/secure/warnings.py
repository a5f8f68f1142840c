"""The warnings of a run whose masks hide less, or bind it to more, than its user may expect."""

from collections.abc import Iterator, Set
from dataclasses import replace

from fedkeel.protocol.cohorts import Step
from fedkeel.rounds.progress import Progress
from fedkeel.spec.schema import FederationSpec
from fedkeel.status.history import HistoryLine
from fedkeel.text import some


def masks_nothing(spec: FederationSpec) -> bool:
    return spec.workflow.type == "Evaluate" and not spec.statistics


def about_the_spec(spec: FederationSpec) -> Iterator[str]:
    if spec.secure_aggregation and (round := spec.secure_aggregation.abandon_round):
        yield (
            f"abandonRound is {round}. Giving up a sealed round exposes the update of the missing site to "
            "the aggregator, if its upload had already left"
        )
    if masks_nothing(spec):
        yield "secureAggregation masks nothing in this run: each site's scores travel in clear"


def about_earlier_seals(sealed: Set[Step], progress: Progress | None) -> Iterator[str]:
    """Explain why a run that has ended again on the same results has taken no notice of a correction."""
    pending = [step for step in sealed if progress is None or step.round > progress.round]
    if pending:
        yield (
            f"The sites' results of {min(pending)} were sealed before this start, so no change to their code "
            "or data has reached them. To correct those results, start a new run"
        )


def with_any_change_of_cohort(progress: Progress) -> Progress:
    """Add a warning to the newest history line if its round has summed other sites than the round before."""
    before = _cohort_in(progress.previous) if progress.previous else set()
    now = _cohort_in(progress.line)
    if not before or not now or before == now:
        return progress
    warning = (
        f"Of two rounds in a row, only one has summed the update of {some(sorted(before ^ now))}, so the "
        "aggregator can estimate that update from their difference"
    )
    return _with_warning(progress, warning)


def with_any_left_out(progress: Progress, sites: Set[str]) -> Progress:
    """Add a warning to the newest history line if these sites have answered in vain."""
    if not sites:
        return progress
    warning = (
        f"The totals leave out {some(sorted(sites))}, because under secureAggregation the same sites answer "
        "every question; start a new run to have others"
    )
    return _with_warning(progress, warning)


def _with_warning(progress: Progress, warning: str) -> Progress:
    line = progress.line
    if warning in (line.warnings or ()):
        return progress
    return replace(progress, line=line.model_copy(update={"warnings": [*(line.warnings or ()), warning]}))


def _cohort_in(line: HistoryLine) -> set[str]:
    return {site for site, result in line.results_of("train").items() if result.weight}
