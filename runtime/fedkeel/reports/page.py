"""Lays runs out on one HTML page. The page holds its own script and data, and may fetch nothing."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from importlib.resources import files
from typing import Any

import jinja2
from plotly.offline import get_plotlyjs
from rich.filesize import decimal

from fedkeel.protocol.tasks import Outcome
from fedkeel.reports import charts
from fedkeel.reports.runs import Run, differing_settings, shared_settings
from fedkeel.spec.overrides import shown
from fedkeel.status.absences import Absences
from fedkeel.status.history import HistoryLine, ScoredTask

_MAX_METRICS = 12
_MAX_SITE_METRICS = 4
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


def render(runs: Sequence[Run]) -> str:
    """Return the page: charts that compare the runs, and then a section for each run."""
    paths = differing_settings(runs)
    labels = _labels(runs, paths)
    metrics = _metrics(runs)
    overlay = partial(charts.overlay, runs, labels)
    curves = {f"{task}: {name}": overlay(_mean(task, name)) for task, name in metrics[:_MAX_METRICS]}
    costs = {title: overlay(value, is_cost=True) for title, value in _COSTS.items()}
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    template = environment.from_string((files(__package__) / "page.html").read_text("utf-8"))
    return template.render(
        runs=[_section(run, labels[number], number) for number, run in enumerate(runs)],
        paths=paths,
        shown=shown,
        shared=shared_settings(runs),
        curves=_as_json(curves),
        more_metrics=len(metrics) - len(curves),
        costs=_as_json(costs),
        max_points=charts.MAX_POINTS,
        plotly=get_plotlyjs(),
    )


def _section(run: Run, label: str, number: int) -> dict[str, Any]:
    """Return what the template shows of one run."""
    in_history = {site for line in run.history for site in line.sites}
    sites = sorted(in_history | set(run.cross_site), key=_natural_key)
    drawn = sites[:_MAX_SITES]
    figures = {
        f"{task}: {name}, by site": charts.per_site(run, drawn, task, name)
        for task, name in _metrics([run])[:_MAX_SITE_METRICS]
    }
    settings = run.settings or {}
    planned = settings.get("rounds") if settings.get("workflow.type") == "Train" else None
    return {
        "run": run,
        "label": label,
        "style": charts.run_style(number),
        "last": run.history[-1] if run.history else None,
        "planned": planned if isinstance(planned, int) else 0,
        "last_score": _last_score(run),
        "seconds": sum(line.seconds for line in run.history[1:]),
        "up": decimal(sum(line.bytes_up for line in run.history)),
        "down": decimal(sum(line.bytes_down for line in run.history)),
        "sites": len(sites),
        "more_sites": len(sites) - len(drawn),
        "charts": _as_json(figures),
        "wide_charts": _as_json(_wide_charts(run, drawn)),
        "absences": Absences(run.history).worst(),
        "problems": Counter(_problems(run)).most_common(_MAX_PROBLEMS),
    }


def _wide_charts(run: Run, sites: Sequence[str]) -> dict[str, Any]:
    """Return the grids of participation and of cross-site scores, by title."""
    figures = {}
    if run.history and run.history[-1].round:
        figures["Who took part"] = charts.participation(run, sites)
    results = [result for row in run.cross_site.values() for result in row.values()]
    metrics = _sorted_metrics(name for result in results for name in result.metrics)
    for name in metrics[:_MAX_SITE_METRICS]:
        figures[f"Cross-site {name}"] = charts.cross_site(run, sites, name)
    return figures


def _last_score(run: Run) -> float | None:
    """Return the latest value of the metric by which the best model was chosen."""
    if not run.best:
        return None
    scores = (line.evaluate.get(run.best.metric) for line in reversed(run.history))
    return next((score for score in scores if score is not None), None)


def _labels(runs: Sequence[Run], paths: Sequence[str]) -> list[str]:
    """Label each run with its values of the settings at `paths`.

    If those labels are long, or do not tell the runs apart, the folders' names are used instead.
    """
    ends = {path: path.rpartition(".")[2] for path in paths}
    counts = Counter(ends.values())
    names = {path: end if counts[end] == 1 else path for path, end in ends.items()}
    labels = []
    for run in runs:
        settings = run.settings or {}
        parts = [f"{names[path]}={shown(value)}" for path, value in settings.items() if path in names]
        labels.append(", ".join(parts))
    are_distinct = len(set(labels)) == len(runs)
    if are_distinct and all(0 < len(label) <= _MAX_LABEL_CHARS for label in labels):
        return labels
    return [run.name for run in runs]


def _metrics(runs: Sequence[Run]) -> list[tuple[ScoredTask, str]]:
    """List the runs' metrics with their tasks, most important first, because the page draws only some.

    Within a task, the metrics that chose a best model come first. The tasks take turns, two metrics at a
    time, so that one task with many metrics does not crowd out the others.
    """
    chosen = {run.best.metric for run in runs if run.best}
    lines = [line for run in runs for line in run.history]
    turns: list[tuple[int, ScoredTask, str]] = []
    for task in _TASKS:
        names = _sorted_metrics(name for line in lines for name in line.means(task))
        names.sort(key=lambda name: name not in chosen)
        turns += [(rank // 2, task, name) for rank, name in enumerate(names)]
    # The sort is stable, so within a turn the order of _TASKS holds.
    turns.sort(key=lambda entry: entry[0])
    return [(task, name) for _, task, name in turns]


def _sorted_metrics(names: Iterable[str]) -> list[str]:
    """Sort the distinct names, with accuracy and loss first."""
    return sorted(set(names), key=lambda name: (name not in ("accuracy", "loss"), name))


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


def _as_json(figures: dict[str, Any]) -> dict[str, Any]:
    return {title: figure.to_plotly_json() for title, figure in figures.items() if figure is not None}
