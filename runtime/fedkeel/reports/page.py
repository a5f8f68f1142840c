"""Lays runs out on one page, which holds its script and data and may fetch nothing."""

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
_TASKS: tuple[ScoredTask, ...] = ("evaluate", "train", "locallyTuned")
_COSTS: dict[str, charts.Value] = {
    "Seconds a round": lambda line: line.seconds if line.round else None,
    "Bytes up a round": lambda line: line.bytes_up if line.round else None,
    "Bytes down a round": lambda line: line.bytes_down if line.round else None,
    "Sites that trained": lambda line: _trained(line) if line.round else None,
    "Epsilon": lambda line: line.epsilon,
}


def render(runs: Sequence[Run]) -> str:
    paths = differing_settings(runs)
    labels, metrics = _labels(runs, paths), _metrics(runs)
    overlay = partial(charts.overlay, runs, labels)
    curves = {f"{task}: {name}": overlay(_mean(task, name)) for task, name in metrics[:_MAX_METRICS]}
    environment = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True)
    return environment.from_string((files(__package__) / "page.html").read_text("utf-8")).render(
        runs=[
            _section(run, label, number) for number, (run, label) in enumerate(zip(runs, labels, strict=True))
        ],
        paths=paths,
        shown=shown,
        shared=shared_settings(runs),
        curves=_drawn(curves),
        more_metrics=len(metrics) - len(curves),
        costs=_drawn({title: overlay(value, is_cost=True) for title, value in _COSTS.items()}),
        max_points=charts.MAX_POINTS,
        plotly=get_plotlyjs(),
    )


def _section(run: Run, label: str, number: int) -> dict[str, Any]:
    sites = sorted(
        {site for line in run.history for site in line.sites} | set(run.cross_site), key=_by_number
    )
    drawn, last = sites[:_MAX_SITES], run.history[-1] if run.history else None
    figures = {
        f"{task}: {name}, by site": charts.per_site(run, drawn, task, name)
        for task, name in _metrics([run])[:_MAX_SITE_METRICS]
    }
    wide = {"Who took part": charts.participation(run, drawn) if last and last.round else None}
    crossed = _in_order(
        name for row in run.cross_site.values() for cell in row.values() for name in cell.metrics
    )
    wide |= {
        f"Cross-site {name}": charts.cross_site(run, drawn, name) for name in crossed[:_MAX_SITE_METRICS]
    }
    scores = (line.evaluate.get(run.best.metric) for line in reversed(run.history) if run.best)
    return {
        "run": run,
        "label": label,
        "style": charts.run_style(number),
        "last": last,
        "planned": planned if isinstance(planned := (run.settings or {}).get("rounds"), int) else 0,
        "last_score": next((score for score in scores if score is not None), None),
        "seconds": sum(line.seconds for line in run.history[1:]),
        "up": decimal(sum(line.bytes_up for line in run.history)),
        "down": decimal(sum(line.bytes_down for line in run.history)),
        "sites": len(sites),
        "more_sites": len(sites) - len(drawn),
        "charts": _drawn(figures),
        "wide_charts": _drawn(wide),
        "absences": Absences(run.history).worst(),
        "problems": Counter(_problems(run)).most_common(_MAX_PROBLEMS),
    }


def _labels(runs: Sequence[Run], paths: Sequence[str]) -> list[str]:
    """The settings that differ, if those are short and tell the runs apart; else the folders' names."""
    ends = {path: path.rpartition(".")[2] for path in paths}
    short = {path: end if list(ends.values()).count(end) == 1 else path for path, end in ends.items()}
    labels = [
        ", ".join(
            f"{short[path]}={shown(value)}" for path, value in (run.settings or {}).items() if path in short
        )
        for run in runs
    ]
    is_clear = len(set(labels)) == len(runs) and all(0 < len(label) <= _MAX_LABEL_CHARS for label in labels)
    return labels if is_clear else [run.name for run in runs]


def _metrics(runs: Sequence[Run]) -> list[tuple[ScoredTask, str]]:
    """Those by which a best model was chosen come first, and every task gets its turn."""
    chosen = {run.best.metric for run in runs if run.best}
    ranked = [
        (rank // 2, order, task, name)
        for order, task in enumerate(_TASKS)
        for rank, name in enumerate(
            sorted(
                _in_order(n for run in runs for line in run.history for n in line.means(task)),
                key=lambda n: n not in chosen,
            )
        )
    ]
    return [(task, name) for _, _, task, name in sorted(ranked, key=lambda entry: entry[:2])]


def _in_order(names: Iterable[str]) -> list[str]:
    return sorted(set(names), key=lambda name: (name not in ("accuracy", "loss"), name))


def _by_number(site: str) -> list[object]:
    return [(len(part), part) if n % 2 else part for n, part in enumerate(re.split(r"([0-9]+)", site))]


def _mean(task: ScoredTask, name: str) -> Callable[[HistoryLine], float | None]:
    return lambda line: line.means(task).get(name)


def _trained(line: HistoryLine) -> int:
    return sum("train" in tasks and tasks["train"].outcome == Outcome.OK for tasks in line.sites.values())


def _problems(run: Run) -> Iterable[str]:
    for line in run.history:
        yield from filter(None, [line.note])
        yield from (f"The state of {site} was reset: {why}" for site, why in (line.state_reset or {}).items())
        for site, results in line.sites.items():
            yield from (f"{site}, {task}: {r.message}" for task, r in results.items() if r.message)


def _drawn(figures: dict[str, Any]) -> dict[str, Any]:
    return {title: figure.to_plotly_json() for title, figure in figures.items() if figure is not None}
