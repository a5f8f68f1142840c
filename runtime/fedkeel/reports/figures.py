"""Lists every number of a run as one row, and writes the rows as CSV."""

import csv
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple, TextIO, get_args

from fedkeel.reports.runs import Run, differing_settings
from fedkeel.reports.statistics import WITHHELD, Column, Statistics
from fedkeel.spec.overrides import shown
from fedkeel.status.history import HistoryLine, ScoredTask, SiteResult

SCORED_TASKS: tuple[ScoredTask, ...] = get_args(ScoredTask)
ROUND = "round"
"""This is the `task` of the figures that belong to a whole round, such as its seconds and bytes."""
_FORMULA_SIGNS = ("=", "+", "-", "@")


class Figure(NamedTuple):
    """One number of a run.

    The fields are the CSV's columns, and `site` is empty for a figure of all sites.
    """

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
    if line.epsilon is not None:
        costs["epsilon"] = line.epsilon
    for metric, value in costs.items():
        yield Figure(line.round, ROUND, metric=metric, value=value)
    for site, epsilon in (line.site_epsilons or {}).items():
        yield Figure(line.round, ROUND, site, metric="epsilon", value=epsilon)
    for site, results in line.sites.items():
        for name, result in results.items():
            yield from _figures_of_result(Figure(line.round, name, site), result)


def write_csv(runs: Sequence[Run], file: TextIO) -> None:
    """Write a row for each figure, with a further column for each setting in which the runs differ."""
    paths = differing_settings(run.settings for run in runs)
    writer = csv.writer(file)
    writer.writerow(map(_escape_formula, ["run", *Figure._fields, *paths]))
    for run in runs:
        settings = [_setting((run.settings or {}).get(path)) for path in paths]
        for figure in _all_figures(run):
            writer.writerow(map(_escape_formula, [run.name, *figure, *settings]))


def _all_figures(run: Run) -> Iterator[Figure]:
    for line in run.history:
        yield from figures_of(line)
    last = run.history[-1].round if run.history else 0
    for site, scores in run.cross_site.items():
        for owner, result in scores.items():
            yield from _figures_of_result(Figure(last, "crossSite", site, owner), result)
    if run.statistics:
        yield from _figures_of_statistics(run.statistics)


def _figures_of_statistics(statistics: Statistics) -> Iterator[Figure]:
    """Yield a row for each figure, named COLUMN/FIGURE. One that is withheld has no value, and says so."""
    for site, table in {"": statistics, **statistics.sites}.items():
        place = Figure(0, "statistics", site)
        yield place._replace(metric="rows", value=table.rows, outcome=WITHHELD if table.rows is None else "")
        for name, column in table.columns.items():
            for figure, detail, value in _figures_of_column(column):
                outcome = WITHHELD if value is None and figure in column.withheld else ""
                yield place._replace(metric=f"{name}/{figure}{detail}", value=value, outcome=outcome)


def _figures_of_column(column: Column) -> Iterator[tuple[str, str, float | None]]:
    """Yield each figure's name, what tells it from the others of that name, and its value."""
    yield "count", "", column.count
    yield "missing", "", column.missing
    lists: dict[str, Mapping[str, float | None]] = {"categories": column.categories or {}}
    if column.type == "numbers":
        yield "mean", "", column.mean
        yield "std", "", column.std
        bins: dict[str, float | None] = {}
        if column.histogram:
            edges = pairwise(column.histogram.edges)
            for (low, high), count in zip(edges, column.histogram.counts, strict=False):
                bins[f"{low}..{high}"] = count
        lists = {"quantiles": column.quantiles or {}, "histogram": bins}
    for figure, values in lists.items():
        for detail, value in values.items():
            yield figure, f"/{detail}", value
        if figure in column.withheld and None not in values.values():
            yield figure, "", None


def _figures_of_result(place: Figure, result: SiteResult) -> Iterator[Figure]:
    """Yield a row for each metric. A result without metrics still gets one, to show who took part."""
    place = place._replace(outcome=result.outcome, weight=result.weight)
    if not result.metrics:
        yield place
    for name, value in result.metrics.items():
        yield place._replace(metric=name, value=value)


def _setting(value: object) -> object:
    return shown(value) if isinstance(value, bool | list) else value


def _escape_formula(cell: object) -> object:
    """Put a quote before text that starts like a formula, which a spreadsheet would otherwise run."""
    if isinstance(cell, str) and (cell.lstrip().startswith(_FORMULA_SIGNS) or cell.startswith(("\t", "\r"))):
        return f"'{cell}"
    return cell
