"""Every number of a run, one to a row, and their CSV."""

import csv
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TextIO, get_args

from fedkeel.reports.runs import Run, differing_settings
from fedkeel.spec.overrides import shown
from fedkeel.status.history import HistoryLine, ScoredTask, SiteResult

SCORED_TASKS: tuple[ScoredTask, ...] = get_args(ScoredTask)
ROUND = "round"
"""In place of a task, for what the round itself cost."""
_FORMULA_SIGNS = ("=", "+", "-", "@")


class Figure(NamedTuple):
    round: int
    task: str
    site: str = ""
    model: str = ""
    outcome: str = ""
    weight: float | None = None
    metric: str = ""
    value: float | None = None


def figures_of(line: HistoryLine) -> Iterator[Figure]:
    for task in SCORED_TASKS:
        for metric, mean in line.means(task).items():
            yield Figure(line.round, task, metric=metric, value=mean)
    costs = {"seconds": line.seconds, "bytesUp": line.bytes_up, "bytesDown": line.bytes_down}
    for metric, value in (costs | ({} if line.epsilon is None else {"epsilon": line.epsilon})).items():
        yield Figure(line.round, ROUND, metric=metric, value=value)
    for site, results in line.sites.items():
        for name, result in results.items():
            yield from _of_result(Figure(line.round, name, site), result)


def write_csv(runs: Sequence[Run], file: TextIO) -> None:
    paths, writer = differing_settings(runs), csv.writer(file)
    writer.writerow(map(_as_text, ["run", *Figure._fields, *paths]))
    for run in runs:
        settings = [_setting((run.settings or {}).get(path)) for path in paths]
        for figure in _all_figures(run):
            writer.writerow(map(_as_text, [run.name, *figure, *settings]))


def _all_figures(run: Run) -> Iterator[Figure]:
    for line in run.history:
        yield from figures_of(line)
    last = run.history[-1].round if run.history else 0
    for site, scores in run.cross_site.items():
        for owner, result in scores.items():
            yield from _of_result(Figure(last, "crossSite", site, owner), result)


def _of_result(place: Figure, result: SiteResult) -> Iterator[Figure]:
    """A result without metrics still has a row, which shows who took part."""
    place = place._replace(outcome=result.outcome, weight=result.weight)
    yield from [place._replace(metric=name, value=value) for name, value in result.metrics.items()] or [place]


def _setting(value: object) -> object:
    return shown(value) if isinstance(value, bool | list) else value


def _as_text(cell: object) -> object:
    """A spreadsheet would run text that starts like a formula."""
    if isinstance(cell, str) and (cell.lstrip().startswith(_FORMULA_SIGNS) or cell.startswith(("\t", "\r"))):
        return f"'{cell}"
    return cell
