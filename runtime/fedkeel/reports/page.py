"""Lays runs out on one HTML page. The page holds its own script and data, and may fetch nothing."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import islice
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs

from fedkeel.protocol.tasks import Outcome
from fedkeel.reports import charts, class_charts, distributions
from fedkeel.reports.cautions import cautions_about
from fedkeel.reports.charts import Chart, with_figures
from fedkeel.reports.comparison import compare
from fedkeel.reports.groups import Group, group_runs
from fedkeel.reports.labels import labels_of
from fedkeel.reports.metric_names import kind_in_runs, metrics_of
from fedkeel.reports.runs import Run, differing_settings, shared_settings
from fedkeel.reports.site_details import MAX_SITES, natural_key
from fedkeel.reports.statistics import Statistics
from fedkeel.reports.table_rows import table_row
from fedkeel.spec.overrides import shown
from fedkeel.status.history import HistoryLine, ScoredTask

_MAX_METRICS = 12
_MAX_CLASS_CHARTS = 12
_COSTS: dict[str, charts.Value] = {
    "Seconds a round": lambda line: line.seconds if line.round else None,
    "Bytes up a round": lambda line: line.bytes_up if line.round else None,
    "Bytes down a round": lambda line: line.bytes_down if line.round else None,
    "Sites that trained": lambda line: None if _has_answers(line) else _sites_that_did("train", line),
    "Sites that answered": lambda line: _sites_that_did("answer", line) if _has_answers(line) else None,
    "Epsilon": lambda line: line.epsilon,
}


def render(runs: Sequence[Run]) -> str:
    """Return the page: tables and charts that compare the groups of runs, and then a part for each run."""
    groups = group_runs(runs)
    paths = differing_settings(group.settings for group in groups)
    labels = labels_of(groups, paths)
    metrics = metrics_of(runs)
    overlay = partial(charts.overlay, groups, labels)
    curves = [
        Chart(f"{task}: {name}", overlay(_mean(task, name)), kind_in_runs(runs, task, name))
        for task, name in metrics[:_MAX_METRICS]
    ]
    costs = [Chart(title, overlay(value, is_cost=True)) for title, value in _COSTS.items()]
    comparisons = list(_comparisons(groups))
    said = {caution for comparison in comparisons for caution in comparison["table"].cautions}
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fedkeel.reports", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template("page.html").render(
        title=_title(groups),
        groups=[table_row(group, labels[number], number) for number, group in enumerate(groups)],
        paths=paths,
        shown=shown,
        shared=shared_settings(group.settings for group in groups),
        comparisons=comparisons,
        cautions=[caution for caution in cautions_about(runs) if caution not in said],
        curves=with_figures(curves),
        more_metrics=len(metrics) - len(curves),
        class_charts=with_figures(islice(_class_charts(groups, labels), _MAX_CLASS_CHARTS)),
        costs=with_figures(costs),
        statistics=_statistics(groups),
        max_points=charts.MAX_POINTS,
        plotly=get_plotlyjs(),
    )


def _title(groups: Sequence[Group]) -> str:
    federated = [group for group in groups if not group.alone]
    if len(federated) == 1:
        return federated[0].name
    return f"{sum(len(group.runs) for group in groups)} runs"


def _comparisons(groups: Sequence[Group]) -> Iterator[dict[str, Any]]:
    for federated in groups:
        baselines = [group for group in groups if group.federated is federated]
        if baselines and (comparison := compare(federated, baselines)):
            styles = [charts.run_style(groups.index(group)) for group in (federated, *baselines)]
            yield {"name": federated.name, "table": comparison, "styles": styles}


def _class_charts(groups: Sequence[Group], labels: Sequence[str]) -> Iterator[Chart]:
    """Yield the ROC curves of the compared models, and then their confusion matrices."""
    lines = [run.compared_line for group in groups for run in group.counted if run.compared_line]
    names = sorted({name for line in lines for name in line.pooled_in("evaluate")})
    for name in names:
        if figure := class_charts.roc(groups, labels, name):
            yield Chart(f"ROC of {name}", figure, f"pooled, {_which_model(groups)}")
    for group, label in zip(groups, labels, strict=True):
        for name in names:
            if figure := class_charts.confusion(group, name):
                title = f"{name}, {label}" if len(groups) > 1 else name
                counts = "pooled counts" if len(group.counted) == 1 else "pooled counts, mean of seeds"
                yield Chart(title, figure, f"{counts}, {_which_model([group])}")


def _which_model(groups: Sequence[Group]) -> str:
    models = {group.runs[0].compared_model for group in groups}
    return f"{models.pop()} model" if len(models) == 1 else "last model, or best with early stopping"


def _statistics(groups: Sequence[Group]) -> list[dict[str, Any]]:
    """Return the cards of each group that has statistics of its own. Baselines describe the same tables."""
    found: dict[str, Statistics] = {}
    for group in groups:
        run = next((run for run in group.runs if run.statistics), None)
        if run and run.statistics and not group.alone and run.statistics not in found.values():
            found[run.name] = run.statistics
    parts = []
    for name, statistics in found.items():
        sites = sorted(statistics.sites, key=natural_key)[:MAX_SITES]
        cards = distributions.cards(statistics, sites, distributions.MAX_ROWS // len(found))
        parts.append(
            {
                "name": name,
                "statistics": statistics,
                "sites": sites,
                "cards": cards,
                "more_sites": len(statistics.sites) - len(sites),
                "more_columns": len(statistics.columns) - len(cards),
            }
        )
    return parts


def _mean(task: ScoredTask, name: str) -> Callable[[HistoryLine], float | None]:
    return lambda line: line.means(task).get(name)


def _has_answers(line: HistoryLine) -> bool:
    return any("answer" in tasks for tasks in line.sites.values())


def _sites_that_did(task: ScoredTask, line: HistoryLine) -> int | None:
    if not line.round:
        return None
    return sum(task in tasks and tasks[task].outcome == Outcome.OK for tasks in line.sites.values())
