"""Lays runs out on one HTML page. The page holds its own script and data, and may fetch nothing."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice
from statistics import fmean
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs
from rich.filesize import decimal

from fedkeel.protocol.tasks import Outcome
from fedkeel.reports import charts, class_charts, distributions
from fedkeel.reports.baselines import TRAINING_WORKFLOWS
from fedkeel.reports.comparison import compare
from fedkeel.reports.groups import Group, group_runs
from fedkeel.reports.metric_names import in_order, kind_of, ranked
from fedkeel.reports.runs import Run, differing_settings, shared_settings
from fedkeel.reports.spread import Spread
from fedkeel.reports.statistics import Statistics
from fedkeel.spec.overrides import shown
from fedkeel.status.absences import Absences
from fedkeel.status.history import HistoryLine, ScoredTask

_MAX_METRICS = 12
_MAX_SITE_METRICS = 4
_MAX_CLASS_CHARTS = 12
_MAX_SITES = 100
_MAX_PROBLEMS = 20
_MAX_LABEL_CHARS = 70
_TASKS: tuple[ScoredTask, ...] = ("evaluate", "train", "locallyTuned", "answer")
_COSTS: dict[str, charts.Value] = {
    "Seconds a round": lambda line: line.seconds if line.round else None,
    "Bytes up a round": lambda line: line.bytes_up if line.round else None,
    "Bytes down a round": lambda line: line.bytes_down if line.round else None,
    "Sites that trained": lambda line: None if _has_answers(line) else _sites_that_did("train", line),
    "Sites that answered": lambda line: _sites_that_did("answer", line) if _has_answers(line) else None,
    "Epsilon": lambda line: line.epsilon,
}


@dataclass(frozen=True)
class _Chart:
    """A plotly figure with its caption. `remark` says what kind of number it shows."""

    title: str
    figure: Any
    remark: str = ""


def render(runs: Sequence[Run]) -> str:
    """Return the page: tables and charts that compare the groups of runs, and then a part for each run."""
    groups = group_runs(runs)
    paths = differing_settings(group.settings for group in groups)
    labels = _labels(groups, paths)
    metrics = _metrics(runs)
    overlay = partial(charts.overlay, groups, labels)
    curves = [
        _Chart(f"{task}: {name}", overlay(_mean(task, name)), _kind(runs, task, name))
        for task, name in metrics[:_MAX_METRICS]
    ]
    costs = [_Chart(title, overlay(value, is_cost=True)) for title, value in _COSTS.items()]
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("fedkeel.reports", "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    return environment.get_template("page.html").render(
        title=_title(groups),
        groups=[_row(group, labels[number], number) for number, group in enumerate(groups)],
        paths=paths,
        shown=shown,
        shared=shared_settings(group.settings for group in groups),
        comparisons=list(_comparisons(groups)),
        curves=_drawn(curves),
        more_metrics=len(metrics) - len(curves),
        class_charts=_drawn(islice(_class_charts(groups, labels), _MAX_CLASS_CHARTS)),
        costs=_drawn(costs),
        statistics=_statistics(groups),
        max_points=charts.MAX_POINTS,
        plotly=get_plotlyjs(),
    )


def _title(groups: Sequence[Group]) -> str:
    federated = [group for group in groups if not group.alone]
    if len(federated) == 1:
        return federated[0].name
    return f"{sum(len(group.runs) for group in groups)} runs"


def _row(group: Group, label: str, number: int) -> dict[str, Any]:
    """Return what the template shows of one group. Its figures are means over the runs that count."""
    runs = group.counted
    bests = [run.best for run in runs if run.best]
    bests = [best for best in bests if best.metric == bests[0].metric]
    last_lines = [run.history[-1] for run in runs if run.history]
    settings = group.settings or {}
    planned = settings.get("rounds") if settings.get("workflow.type") in TRAINING_WORKFLOWS else None

    def mean_total(value: Callable[[HistoryLine], float]) -> float:
        return fmean(sum(map(value, run.history)) for run in runs)

    return {
        "group": group,
        "label": label,
        "style": charts.run_style(number),
        "sites": max(len(_sites_of(run)) for run in runs),
        "rounds": _span(line.round for line in last_lines),
        "planned": planned if isinstance(planned, int) and _ends_before(last_lines, planned) else None,
        "failures": sum(run.failure is not None for run in group.runs),
        "best": Spread.of(best.value for best in bests),
        "metric": bests[0].metric if bests else "",
        "kind": _kind(runs, "evaluate", bests[0].metric) if bests else "",
        "best_rounds": _span(best.round for best in bests),
        "last": Spread.of(_last_score(run, bests[0].metric) for run in runs) if bests else None,
        "seconds": mean_total(lambda line: line.seconds if line.round else 0),
        "up": decimal(round(mean_total(lambda line: line.bytes_up))),
        "down": decimal(round(mean_total(lambda line: line.bytes_down))),
        "epsilon": max((line.epsilon for line in last_lines if line.epsilon is not None), default=None),
        "runs": [_part(run) for run in group.runs],
    }


def _ends_before(last_lines: Sequence[HistoryLine], planned: int) -> bool:
    return any(line.round < planned for line in last_lines)


def _span(rounds: Iterable[int]) -> str:
    """Write the range of some rounds, as in "3 to 7", or "" if there are none."""
    found = sorted(set(rounds))
    if len(found) > 1:
        return f"{found[0]} to {found[-1]}"
    return "".join(map(str, found))


def _part(run: Run) -> dict[str, Any]:
    """Return what the template shows of one run's sites."""
    sites = _sites_of(run)
    drawn = sites[:_MAX_SITES]
    curves = [
        _Chart(
            f"{task}: {name}, by site",
            charts.per_site(run, drawn, task, name),
            f"all sites: {_kind([run], task, name)}",
        )
        for task, name in _metrics([run])[:_MAX_SITE_METRICS]
    ]
    content = {
        "charts": _drawn(curves),
        "grids": _drawn(_grids(run, drawn)),
        "problems": Counter(_problems(run)).most_common(_MAX_PROBLEMS),
    }
    return {
        **content,
        "has_content": any(content.values()),
        "run": run,
        "more_sites": len(sites) - len(drawn),
        "absences": Absences(run.history).worst(),
    }


def _sites_of(run: Run) -> list[str]:
    sites = {site for line in run.history for site in line.sites}
    sites.update(run.cross_site, run.statistics.sites if run.statistics else ())
    return sorted(sites, key=_natural_key)


def _grids(run: Run, sites: Sequence[str]) -> Iterator[_Chart]:
    """Yield the grids of participation and of cross-site scores."""
    if run.history and run.history[-1].round:
        yield _Chart("Who took part", charts.participation(run, sites))
    results = [result for row in run.cross_site.values() for result in row.values()]
    scored = {name for line in run.history for name in line.evaluate}
    left_out = scored.difference(name for task, name in _metrics([run]) if task == "evaluate")
    metrics = in_order(name for result in results for name in result.metrics if name not in left_out)
    for name in metrics[:_MAX_SITE_METRICS]:
        yield _Chart(f"Cross-site {name}", charts.cross_site(run, sites, name))


def _comparisons(groups: Sequence[Group]) -> Iterator[dict[str, Any]]:
    for federated in groups:
        baselines = [group for group in groups if group.federated is federated]
        if baselines and (comparison := compare(federated, baselines)):
            styles = [charts.run_style(groups.index(group)) for group in (federated, *baselines)]
            yield {"name": federated.name, "table": comparison, "styles": styles}


def _class_charts(groups: Sequence[Group], labels: Sequence[str]) -> Iterator[_Chart]:
    """Yield the ROC curves of the compared models, and then their confusion matrices."""
    lines = [run.compared_line for group in groups for run in group.counted if run.compared_line]
    names = sorted({name for line in lines for name in line.pooled_in("evaluate")})
    for name in names:
        if figure := class_charts.roc(groups, labels, name):
            yield _Chart(f"ROC of {name}", figure, f"pooled, {_which_model(groups)}")
    for group, label in zip(groups, labels, strict=True):
        for name in names:
            if figure := class_charts.confusion(group, name):
                title = f"{name}, {label}" if len(groups) > 1 else name
                counts = "pooled counts" if len(group.counted) == 1 else "pooled counts, mean of seeds"
                yield _Chart(title, figure, f"{counts}, {_which_model([group])}")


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
        sites = sorted(statistics.sites, key=_natural_key)[:_MAX_SITES]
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


def _last_score(run: Run, metric: str) -> float | None:
    scores = (line.evaluate.get(metric) for line in reversed(run.history))
    return next((score for score in scores if score is not None), None)


def _kind(runs: Sequence[Run], task: ScoredTask, name: str) -> str:
    return kind_of((line for run in runs for line in run.history), task, name)


def _labels(groups: Sequence[Group], paths: Sequence[str]) -> list[str]:
    """Label the groups for the legend. A baseline is named after its site and its federated group."""
    federated = [group for group in groups if not group.alone]
    if len(federated) == 1 and len(groups) > 1:
        return [f"{group.alone} alone" if group.alone else "federated" for group in groups]
    labels = dict(zip(federated, _labels_by_settings(federated, paths), strict=True))
    return [
        f"{labels[group.federated]}: {group.alone} alone" if group.federated else labels[group]
        for group in groups
    ]


def _labels_by_settings(groups: Sequence[Group], paths: Sequence[str]) -> list[str]:
    """Label each group with its values of the settings at `paths`.

    If those labels are long, or do not tell the groups apart, the folders' names are used instead.
    """
    ends = {path: path.rpartition(".")[2] for path in paths}
    counts = Counter(ends.values())
    names = {path: end if counts[end] == 1 else path for path, end in ends.items()}
    labels = []
    for group in groups:
        settings = group.settings or {}
        parts = [f"{names[path]}={shown(value)}" for path, value in settings.items() if path in names]
        labels.append(", ".join(parts))
    are_distinct = len(set(labels)) == len(groups)
    if are_distinct and all(0 < len(label) <= _MAX_LABEL_CHARS for label in labels):
        return labels
    return [group.name for group in groups]


def _metrics(runs: Sequence[Run]) -> list[tuple[ScoredTask, str]]:
    """List the runs' metrics with their tasks, most important first, because the page draws only some.

    Within a task, the metrics that chose a best model come first. The tasks take turns, two metrics at a
    time, so that one task with many metrics does not crowd out the others.
    """
    chosen = {run.best.metric for run in runs if run.best}
    lines = [line for run in runs for line in run.history]
    turns: list[tuple[int, ScoredTask, str]] = []
    for task in _TASKS:
        names = ranked(lines, task, chosen)
        turns += [(rank // 2, task, name) for rank, name in enumerate(names)]
    # The sort is stable, so within a turn the order of _TASKS holds.
    turns.sort(key=lambda entry: entry[0])
    return [(task, name) for _, task, name in turns]


def _natural_key(site: str) -> list[object]:
    """Return a sort key that compares digits as numbers, so that site-2 comes before site-10."""
    return [(len(part), part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", site))]


def _mean(task: ScoredTask, name: str) -> Callable[[HistoryLine], float | None]:
    return lambda line: line.means(task).get(name)


def _has_answers(line: HistoryLine) -> bool:
    return any("answer" in tasks for tasks in line.sites.values())


def _sites_that_did(task: ScoredTask, line: HistoryLine) -> int | None:
    if not line.round:
        return None
    return sum(task in tasks and tasks[task].outcome == Outcome.OK for tasks in line.sites.values())


def _problems(run: Run) -> Iterable[str]:
    for line in run.history:
        if line.note:
            yield line.note
        for site, reason in (line.state_reset or {}).items():
            yield f"The state of {site} was reset: {reason}"
        for site, results in line.sites.items():
            for task, result in results.items():
                if result.message:
                    yield f"{site}, {task}: {result.message}"


def _drawn(found: Iterable[_Chart]) -> list[_Chart]:
    """Keep the charts that have something to show, with their figures as JSON."""
    return [replace(chart, figure=chart.figure.to_plotly_json()) for chart in found if chart.figure]
