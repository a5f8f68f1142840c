"""Finds what would make the figures of some runs mislead, whether or not the runs have baselines."""

from collections.abc import Iterator, Sequence

from fedkeel.reports.runs import Run
from fedkeel.text import some


def cautions_about(runs: Sequence[Run]) -> Iterator[str]:
    if unscored := [run.name for run in runs if _last_model_lacks_a_score(run)]:
        yield (
            f"The last model of {some(unscored)} has no score, so figures of the last models leave it out. "
            "It may have diverged; the history has each site's result."
        )
    if names := _two_with_different_code(runs):
        yield (
            f"Not all runs were made with the same learner code: {names[0]} and {names[1]} differ. "
            "Unless that is what you compare, make them again with --fresh."
        )


def _last_model_lacks_a_score(run: Run) -> bool:
    return bool(run.best and run.last_scored_line and run.best.metric not in run.last_scored_line.evaluate)


def _two_with_different_code(runs: Sequence[Run]) -> tuple[str, str] | None:
    """Name two runs in which one site ran different code under the same entrypoint, command or name.

    Sites may differ from each other, and a change to one of those already shows among the settings.
    """
    first: dict[tuple[tuple[str, ...], str], tuple[str, set[str]]] = {}
    for run in runs:
        started_by: tuple[str, ...] = ()
        if run.spec:
            started_by = (run.spec.learner.name or "", *run.spec.learner.code_arguments)
        for site, hashes in _code_by_site(run).items():
            other, its_hashes = first.setdefault((started_by, site), (run.name, hashes))
            if hashes != its_hashes:
                return other, run.name
    return None


def _code_by_site(run: Run) -> dict[str, set[str]]:
    hashes: dict[str, set[str]] = {}
    uses = (use for line in run.history for use in line.software or ())
    for use in uses:
        if use.code:
            for site in use.sites:
                hashes.setdefault(site, set()).add(use.code)
    return hashes
