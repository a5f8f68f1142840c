"""The page's charts, as plotly figures. Plotly reads some HTML in its labels, so users' text is escaped."""

import html
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from plotly import colors
from plotly import graph_objects as go

from fedkeel.protocol.tasks import Outcome
from fedkeel.reports.groups import Group
from fedkeel.reports.runs import Run
from fedkeel.reports.spread import Spread
from fedkeel.status.history import ALL_SITES, GLOBAL_BEST, GLOBAL_LAST, HistoryLine, ScoredTask

MAX_POINTS = 1000
Value = Callable[[HistoryLine], float | None]
"""Picks the number to plot from a line of the history, or None if the line has none."""
Point = tuple[float, Spread]

_DASHES = ("solid", "dash", "dot", "dashdot")
_MARKED_POINTS = 30
_ROW_PIXELS = 18
_PARTICIPATION_COLORS = {
    "trained": "#2b7bba",
    "answered": "#3a9d72",
    "scored only": "#a9cfe5",
    "budget spent": "#8c8c8c",
    "late": "#f0b429",
    "failed": "#d64545",
}
_TASK_DONE: dict[ScoredTask, str] = {"train": "trained", "answer": "answered", "evaluate": "scored only"}
"""The first of these tasks that a site had in a round is the one that the grid shows."""


@dataclass(frozen=True)
class Chart:
    """A plotly figure with its caption. `remark` says what kind of number it shows."""

    title: str
    figure: Any
    remark: str = ""


def with_figures(found: Iterable[Chart]) -> list[Chart]:
    """Keep the charts that have something to show, with their figures as JSON."""
    return [replace(chart, figure=chart.figure.to_plotly_json()) for chart in found if chart.figure]


def run_style(number: int) -> dict[str, str]:
    palette = colors.qualitative.D3
    return {"color": palette[number % len(palette)], "dash": _DASHES[number // len(palette) % len(_DASHES)]}


def overlay(groups: Sequence[Group], labels: Sequence[str], value: Value, *, is_cost: bool = False) -> Any:
    """Draw a curve for each group, in the groups' order. Return None if no group has the value."""
    series = [_by_round(group.counted, value) for group in groups]
    if not any(series):
        return None
    range_mode = "tozero" if is_cost else "normal"
    return figure(banded(groups, series, labels), yaxis={"rangemode": range_mode, "exponentformat": "SI"})


def banded(
    groups: Sequence[Group], series: Sequence[Sequence[Point]], labels: Sequence[str], **options: str
) -> list[Any]:
    """Return a curve of means for each group, and then a band for each group that has a spread.

    A trace's `meta` is its group's number, by which the page hides and shows it.
    """
    curves = []
    bands = []
    for number, points in enumerate(series):
        style = run_style(number)
        curve = _curve(points, labels[number], style).update(meta=number, **options)
        if any(other.federated is groups[number] for other in groups):
            # The baselines' curves must not cover the one that they are compared with.
            curve.update(line_width=3, zorder=1)
        curves.append(curve)
        if any(spread.deviation for _, spread in points):
            bands.append(_band(points, style["color"]).update(meta=number))
    return [*curves, *bands]


def _band(points: Sequence[Point], color: str) -> Any:
    upper = [(x, spread.mean + (spread.deviation or 0)) for x, spread in points]
    lower = [(x, spread.mean - (spread.deviation or 0)) for x, spread in points]
    x, y = zip(*reversed(lower), *upper, strict=True)
    return go.Scatter(x=x, y=y, mode="none", fill="toself", fillcolor=color, opacity=0.16, hoverinfo="skip")


def per_site(run: Run, sites: Sequence[str], task: ScoredTask, metric: str) -> Any:
    """Draw a metric's curve at each site, and over all sites. Return None if no site has it."""
    by_site = {site: _metric_at(site, task, metric) for site in sites}
    return _sites_beside(run, by_site, "all sites", lambda line: line.means(task).get(metric))


def epsilon_per_site(run: Run, sites: Sequence[str]) -> Any:
    """Draw each site's epsilon, and the largest. Return None unless the run has Record privacy."""
    by_site = {site: _epsilon_at(site) for site in sites}
    return _sites_beside(run, by_site, "largest", lambda line: line.epsilon)


def _epsilon_at(site: str) -> Value:
    return lambda line: (line.site_epsilons or {}).get(site)


def _sites_beside(run: Run, by_site: dict[str, Value], name: str, overall: Value) -> Any:
    """Draw a thin curve for each site, and a thick one for `overall`. Return None if no site has a value."""
    curves = []
    for number, (site, value) in enumerate(by_site.items()):
        style = {**run_style(number), "width": 1}
        curve = _curve(_by_round([run], value), site, style)
        if curve.x:
            curve.update(mode="lines" if len(curve.x) > 1 else "markers")
            curves.append(curve)
    if not curves:
        return None
    thick = _curve(_by_round([run], overall), name, {"color": "#111", "width": 3})
    return figure([thick, *curves], showlegend=True, legend={"font": {"size": 10}})


def _metric_at(site: str, task: ScoredTask, metric: str) -> Value:
    def value(line: HistoryLine) -> float | None:
        result = line.sites.get(site, {}).get(task)
        return result.metrics.get(metric) if result else None

    return value


def participation(run: Run, sites: Sequence[str]) -> Any:
    """Draw a grid of sites and rounds, whose colours show how each site took part."""
    lines = _thinned(run.history[1:])
    parts = [[_participation_in(line, site) for line in lines] for site in sites]
    kinds = [kind for kind in _PARTICIPATION_COLORS if any(kind in row for row in parts)]
    if not kinds:
        return None
    cells = go.Heatmap(
        x=[line.round for line in lines],
        y=list(map(_escaped, sites)),
        z=[[kinds.index(part) if part else None for part in row] for row in parts],
        text=parts,
        hovertemplate="%{y}, round %{x}: %{text}<extra></extra>",
        hoverongaps=False,
        xgap=1 if len(lines) <= 200 else 0,
        ygap=1,
        zmin=-0.5,
        zmax=len(kinds) - 0.5,
        colorscale=_stepped_scale([_PARTICIPATION_COLORS[kind] for kind in kinds]),
        colorbar={"tickvals": list(range(len(kinds))), "ticktext": kinds, "lenmode": "pixels", "len": 100},
    )
    axis = {"type": "category", "autorange": "reversed", "showgrid": False}
    grid = figure([cells], yaxis=axis, height=max(150, 60 + _ROW_PIXELS * len(sites)))
    return grid.update_xaxes(showgrid=False)


def _stepped_scale(palette: Sequence[str]) -> list[tuple[float, str]]:
    """Return a colour scale in which each colour fills an equal band, with no blending."""
    scale = []
    for number, color in enumerate(palette):
        scale.append((number / len(palette), color))
        scale.append(((number + 1) / len(palette), color))
    return scale


def cross_site(run: Run, sites: Sequence[str], metric: str) -> Any:
    """Draw a grid of how each site scores each site's model, and the best and last global models."""
    scorers = [site for site in (*sites, ALL_SITES) if site in run.cross_site]
    known = {owner for scores in run.cross_site.values() for owner in scores}
    owners = [owner for owner in (*sites, GLOBAL_BEST, GLOBAL_LAST) if owner in known]
    rows = [[run.cross_site[site].get(owner) for owner in owners] for site in scorers]
    cells = go.Heatmap(
        x=list(map(_escaped, owners)),
        y=list(map(_escaped, scorers)),
        z=[[result.metrics.get(metric) if result else None for result in row] for row in rows],
        texttemplate="%{z:.3g}" if len(owners) <= 16 else None,
        hovertemplate="%{y} scores the model of %{x}: %{z:.4g}<extra></extra>",
        hoverongaps=False,
        colorscale="Blues",
    )
    return figure(
        [cells],
        xaxis={"type": "category", "title": "whose model", "showgrid": False},
        yaxis={"type": "category", "title": "scored by", "autorange": "reversed", "showgrid": False},
        height=max(260, 120 + _ROW_PIXELS * len(scorers)),
    )


def _participation_in(line: HistoryLine, site: str) -> str | None:
    """Say how a site took part in a round, as a key of _PARTICIPATION_COLORS, or None if it did not."""
    results = line.sites.get(site, {})
    task = next((task for task in _TASK_DONE if task in results), None)
    if task is None:
        return None
    result = results[task]
    if result.outcome == Outcome.UNSUPPORTED:
        return None
    if result.outcome == Outcome.OK:
        return _TASK_DONE[task]
    if result.outcome == Outcome.SPENT:
        return "budget spent"
    return "late" if result.outcome in (Outcome.LATE, Outcome.ABORTED) else "failed"


def _by_round(runs: Sequence[Run], value: Value) -> list[Point]:
    """Return the spread of a value in each round in which all the runs have it.

    A mean of whichever runs are left would jump each time that one of them stops early.
    """
    values: dict[int, list[float]] = {}
    for run in runs:
        for line in run.history:
            if (found := value(line)) is not None:
                values.setdefault(line.round, []).append(found)
    rounds = _thinned([round for round, found in values.items() if len(found) >= len(runs)])
    return [(round, spread) for round in rounds if (spread := Spread.of(values[round]))]


def _curve(points: Sequence[Point], name: str, style: Mapping[str, Any]) -> Any:
    has_spread = any(spread.deviation is not None for _, spread in points)
    return go.Scatter(
        x=[x for x, _ in points],
        y=[spread.mean for _, spread in points],
        text=[str(spread) for _, spread in points] if has_spread else None,
        name=_escaped(name),
        line=style,
        mode="lines+markers" if len(points) <= _MARKED_POINTS else "lines",
        marker={"size": 4, "color": style["color"]},
        hovertemplate="round %{x}: %{text}" if has_spread else "round %{x}: %{y:.4g}",
    )


def _thinned(items: Sequence[Any]) -> list[Any]:
    """Pick at most MAX_POINTS evenly spaced items. They are counted from the end, to include the last."""
    step = max(1, math.ceil(len(items) / MAX_POINTS))
    return list(reversed(items[::-step]))


def figure(traces: Sequence[Any], **layout: Any) -> Any:
    """Make a figure in the page's style. Its x axis counts rounds, unless `layout` gives another."""
    axis = {"gridcolor": "#e8ebef", "zeroline": False, "automargin": True}
    rounds = 0
    if "xaxis" not in layout:
        rounds = max((trace.x[-1] for trace in traces if len(trace.x)), default=0)
    usual = {
        "template": "none",
        "height": 260,
        "margin": {"l": 10, "r": 10, "t": 10, "b": 10},
        "font": {"family": "system-ui, sans-serif", "size": 12},
        "showlegend": False,
        "hovermode": "closest",
        "hoverlabel": {"namelength": -1},
        "xaxis": {**axis, "title": {"text": "round", "standoff": 4}, "dtick": 1 if rounds < 8 else None},
        "yaxis": axis,
    }
    return go.Figure(traces, usual).update_layout(layout)


def _escaped(text: str) -> str:
    return html.escape(text, quote=False)
