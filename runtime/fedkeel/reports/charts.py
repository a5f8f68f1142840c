"""The page's charts, as plotly figures. Plotly reads some HTML in its labels, so users' text is escaped."""

import html
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from plotly import colors
from plotly import graph_objects as go

from fedkeel.protocol.tasks import Outcome
from fedkeel.reports.runs import Run
from fedkeel.status.history import GLOBAL_BEST, GLOBAL_LAST, HistoryLine, ScoredTask

MAX_POINTS = 1000
Value = Callable[[HistoryLine], float | None]

_DASHES = ("solid", "dash", "dot", "dashdot")
_MARKED_POINTS = 30
_ROW_PIXELS = 18
_PARTS = {"trained": "#2b7bba", "scored only": "#a9cfe5", "late": "#f0b429", "failed": "#d64545"}


def run_style(number: int) -> dict[str, str]:
    palette = colors.qualitative.D3
    return {"color": palette[number % len(palette)], "dash": _DASHES[number // len(palette) % len(_DASHES)]}


def overlay(runs: Sequence[Run], labels: Sequence[str], value: Value, *, is_cost: bool = False) -> Any:
    """A curve per run, in their order, or None if no run has the value."""
    curves = [_curve(run.history, value, labels[n], run_style(n)) for n, run in enumerate(runs)]
    if not any(curve.x for curve in curves):
        return None
    return _figure(curves, yaxis={"rangemode": "tozero" if is_cost else "normal", "exponentformat": "SI"})


def per_site(run: Run, sites: Sequence[str], task: ScoredTask, metric: str) -> Any:
    def at(site: str) -> Value:
        return lambda line: (
            result.metrics.get(metric) if (result := line.sites.get(site, {}).get(task)) else None
        )

    curves = [
        _curve(run.history, at(site), site, {**run_style(n), "width": 1}) for n, site in enumerate(sites)
    ]
    curves = [curve.update(mode="lines" if len(curve.x) > 1 else "markers") for curve in curves if curve.x]
    mean = _curve(
        run.history, lambda line: line.means(task).get(metric), "all sites", {"color": "#111", "width": 3}
    )
    return _figure([mean, *curves], showlegend=True, legend={"font": {"size": 10}}) if curves else None


def participation(run: Run, sites: Sequence[str]) -> Any:
    lines, kinds = _thinned(run.history[1:]), list(_PARTS)
    parts = [[_part(line, site) for line in lines] for site in sites]
    cells = go.Heatmap(
        x=[line.round for line in lines],
        y=list(map(_escaped, sites)),
        z=[[kinds.index(part) if part else None for part in row] for row in parts],
        text=parts,
        hovertemplate="%{y}, round %{x}: %{text}<extra></extra>",
        hoverongaps=False,
        xgap=int(len(lines) <= 200),
        ygap=1,
        zmin=-0.5,
        zmax=len(kinds) - 0.5,
        colorscale=[((n + end) / len(kinds), c) for n, c in enumerate(_PARTS.values()) for end in (0, 1)],
        colorbar={"tickvals": list(range(len(kinds))), "ticktext": kinds, "lenmode": "pixels", "len": 100},
    )
    axis = {"type": "category", "autorange": "reversed", "showgrid": False}
    return _figure([cells], yaxis=axis, height=max(150, 60 + _ROW_PIXELS * len(sites))).update_xaxes(
        showgrid=False
    )


def cross_site(run: Run, sites: Sequence[str], metric: str) -> Any:
    scorers = [site for site in sites if site in run.cross_site]
    known = {owner for scores in run.cross_site.values() for owner in scores}
    owners = [owner for owner in (*sites, GLOBAL_BEST, GLOBAL_LAST) if owner in known]
    rows = [[run.cross_site[site].get(owner) for owner in owners] for site in scorers]
    cells = go.Heatmap(
        x=list(map(_escaped, owners)),
        y=list(map(_escaped, scorers)),
        z=[[result and result.metrics.get(metric) for result in row] for row in rows],
        texttemplate="%{z:.3g}" if len(owners) <= 16 else None,
        hovertemplate="%{y} scores the model of %{x}: %{z:.4g}<extra></extra>",
        hoverongaps=False,
        colorscale="Blues",
    )
    return _figure(
        [cells],
        xaxis={"type": "category", "title": "whose model", "showgrid": False},
        yaxis={"type": "category", "title": "scored by", "autorange": "reversed", "showgrid": False},
        height=max(260, 120 + _ROW_PIXELS * len(scorers)),
    )


def _part(line: HistoryLine, site: str) -> str | None:
    results = line.sites.get(site, {})
    if (
        not (result := results.get("train") or results.get("evaluate"))
        or result.outcome == Outcome.UNSUPPORTED
    ):
        return None
    if result.outcome == Outcome.OK:
        return "trained" if "train" in results else "scored only"
    return "late" if result.outcome in (Outcome.LATE, Outcome.ABORTED) else "failed"


def _curve(history: Sequence[HistoryLine], value: Value, name: str, style: Mapping[str, Any]) -> Any:
    points = _thinned([(line.round, found) for line in history if (found := value(line)) is not None])
    return go.Scatter(
        x=[round for round, _ in points],
        y=[found for _, found in points],
        name=_escaped(name),
        line=style,
        mode="lines+markers" if len(points) <= _MARKED_POINTS else "lines",
        marker={"size": 4, "color": style["color"]},
        hovertemplate="round %{x}: %{y:.4g}",
    )


def _thinned(items: Sequence[Any]) -> list[Any]:
    """Evenly, and with the last."""
    return list(items[:: -math.ceil(len(items) / MAX_POINTS) or -1][::-1])


def _figure(traces: Sequence[Any], **layout: Any) -> Any:
    axis = {"gridcolor": "#e8ebef", "zeroline": False, "automargin": True}
    rounds = max((len(trace.x) and trace.x[-1] for trace in traces if "xaxis" not in layout), default=0)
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
