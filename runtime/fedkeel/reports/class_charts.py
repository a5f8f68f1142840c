"""The charts of a classifier's pooled scores: ROC curves and confusion matrices."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from plotly import graph_objects as go

from fedkeel.reports import charts
from fedkeel.reports.groups import Group
from fedkeel.reports.spread import Spread
from fedkeel.status.history import Pooled

_HEIGHT = 340
_CLASSES_WITH_TEXT = 12
_RATES = np.linspace(0, 1, 101)


def pooled_scores(group: Group, name: str) -> list[Pooled]:
    """Return a pooled metric of each run's compared model."""
    lines = [run.compared_line for run in group.counted if run.compared_line]
    return [pooled for line in lines if (pooled := line.pooled_in("evaluate").get(name))]


def roc(groups: Sequence[Group], labels: Sequence[str], name: str) -> Any:
    """Draw each group's ROC curve. Several seeds are averaged at fixed false positive rates."""
    series = []
    for group in groups:
        curves = [pooled.roc for pooled in pooled_scores(group, name) if pooled.roc]
        if len(curves) == 1:
            series.append([(fpr, Spread(tpr, None)) for fpr, tpr in curves[0]])
        else:
            series.append(_mean_curve(curves))
    if not any(series):
        return None
    hover = "false positives %{x:.3f}, true positives %{y:.3f}"
    axis = {"range": [-0.01, 1.01], "constrain": "domain", "dtick": 0.2}
    chance = {"color": "#9aa4b2", "width": 1, "dash": "dot"}
    return charts.figure(
        charts.banded(groups, series, labels, mode="lines", hovertemplate=hover),
        xaxis={**axis, "title": {"text": "false positive rate"}},
        yaxis={**axis, "title": {"text": "true positive rate"}, "scaleanchor": "x"},
        shapes=[{"type": "line", "x0": 0, "y0": 0, "x1": 1, "y1": 1, "line": chance}],
        height=_HEIGHT,
    )


def _mean_curve(curves: Sequence[Sequence[tuple[float, float]]]) -> list[charts.Point]:
    heights = [np.interp(_RATES, *np.transpose(sorted(curve))).tolist() for curve in curves]
    spreads = [Spread.of(values) for values in zip(*heights, strict=True)]
    points = [(rate, spread) for rate, spread in zip(_RATES.tolist(), spreads, strict=False) if spread]
    return [(0, Spread(0, 0)), *points] if points else []


def confusion(group: Group, name: str) -> Any:
    """Draw the counts, or their mean over the seeds. Colours are shares of a row, so rare classes show."""
    matrices = [pooled.matrix for pooled in pooled_scores(group, name) if pooled.matrix]
    if not matrices:
        return None
    size = len(matrices[0])
    counts = np.mean([np.array(matrix, float) for matrix in matrices if len(matrix) == size], axis=0)
    totals = counts.sum(axis=1, keepdims=True)
    shares = np.divide(counts, totals, out=np.zeros_like(counts), where=totals > 0)
    cells = go.Heatmap(
        x=list(range(size)),
        y=list(range(size)),
        z=shares.round(4).tolist(),
        text=[[f"{count:,.1f}".removesuffix(".0") for count in row] for row in counts],
        texttemplate="%{text}" if size <= _CLASSES_WITH_TEXT else None,
        hovertemplate="class %{y} predicted as %{x}: %{text} (%{z:.1%})<extra></extra>",
        colorscale="Blues",
        zmin=0,
        zmax=1,
        showscale=False,
    )
    axis = {"showgrid": False, "constrain": "domain", "dtick": 1 if size <= _CLASSES_WITH_TEXT else None}
    return charts.figure(
        [cells],
        xaxis={**axis, "title": {"text": "predicted class"}},
        yaxis={**axis, "title": {"text": "true class"}, "autorange": "reversed", "scaleanchor": "x"},
        height=_HEIGHT,
    )
