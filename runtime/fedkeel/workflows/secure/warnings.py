"""The warnings of a run whose masks hide less than its user may expect."""

from collections.abc import Iterator
from dataclasses import replace

from fedkeel.rounds.progress import Progress
from fedkeel.spec.schema import FederationSpec
from fedkeel.status.history import HistoryLine
from fedkeel.text import some


def about_the_spec(spec: FederationSpec) -> Iterator[str]:
    if spec.secure_aggregation and (round := spec.secure_aggregation.abandon_round):
        yield (
            f"abandonRound is {round}. Giving up a sealed round exposes the update of the missing site to "
            "the aggregator, if its upload had already left"
        )
    if spec.workflow.type == "Evaluate" and not spec.statistics:
        yield "secureAggregation masks nothing in this run: each site's scores travel in clear"


def with_any_change_of_cohort(progress: Progress) -> Progress:
    """Add a warning to the newest history line if its round has summed other sites than the round before."""
    line = progress.line
    before = _cohort_in(progress.previous) if progress.previous else set()
    now = _cohort_in(line)
    if not before or not now or before == now:
        return progress
    warning = (
        f"Of two rounds in a row, only one has summed the update of {some(sorted(before ^ now))}, so the "
        "aggregator can estimate that update from their difference"
    )
    if warning in (line.warnings or ()):
        return progress
    return replace(progress, line=line.model_copy(update={"warnings": [*(line.warnings or ()), warning]}))


def _cohort_in(line: HistoryLine) -> set[str]:
    return {site for site, result in line.results_of("train").items() if result.weight}
