"""Metrics that equal their value on all sites' rows together. Return them in `Result.metrics`.

    Result(weight=len(y), metrics={"auroc": metrics.auroc(y, scores), "patients": metrics.total(len(y))})

The arguments may be lists, numpy arrays, pandas columns or torch tensors. Every row counts once, whatever the
result's `weight`. A NaN or an infinity among the values makes the site's metric NaN, which the run reports.
Rows that a numpy masked array masks are left out.
"""

import math
import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from fedkeel.limits import MAX_CLASSES
from fedkeel.pooling.grid import Histogram, Integers, finest_cells
from fedkeel.pooling.parts import Part

__all__ = ["auroc", "confusion", "maximum", "minimum", "total"]


def total(x: Any) -> Part | float:
    """The sum over all sites of `x`, which is a number or an array of numbers."""
    with np.errstate(over="ignore", invalid="ignore"):
        return _of_number("total", _numbers(x, "metrics.total: x").compressed().sum(dtype=np.float64))


def maximum(x: Any) -> Part | float:
    """The highest value at any site of `x`, which is a number or an array of numbers."""
    values = _numbers(x, "metrics.maximum: x").compressed()
    return _of_number("maximum", values.max()) if values.size else Part.of_numbers("maximum", [])


def minimum(x: Any) -> Part | float:
    """The lowest value at any site of `x`, which is a number or an array of numbers."""
    values = _numbers(x, "metrics.minimum: x").compressed()
    return _of_number("minimum", values.min()) if values.size else Part.of_numbers("minimum", [])


def auroc(y: Any, scores: Any) -> Part | float:
    """The area under the ROC curve, as NAME, and the average precision, as NAME/average_precision.

    Args:
        y: Each row's class, 0 or 1.
        scores: Each row's probability or logit of class 1.
    """
    labels, values = _paired(y, scores, "metrics.auroc", "scores")
    is_positive = _classes(labels, 2, "metrics.auroc: y") == 1
    if not np.isfinite(values).all():
        return math.nan
    distinct, positions = np.unique(values.astype(np.float64), return_inverse=True)
    cells = finest_cells(distinct)
    histograms = []
    for rows in (~is_positive, is_positive):
        counts = np.bincount(positions[rows], minlength=len(cells))
        histograms.append(Histogram.adding_up(cells[counts > 0], counts[counts > 0]))
    return Part.of_histograms(*histograms)


def confusion(y: Any, predicted: Any, *, classes: int) -> Part:
    """The confusion matrix, which gives NAME/accuracy, NAME/f1/macro, NAME/f1/0, NAME/f1/1 and so on.

    Precision, recall and dice are named as f1 is.

    Args:
        y: Each row's or each pixel's class, from 0.
        predicted: The class that the model gives it.
        classes: How many classes there are at all sites together.
    """
    classes = operator.index(classes)
    if not 2 <= classes <= MAX_CLASSES:
        raise ValueError(f"metrics.confusion: classes is {classes}; give a number from 2 to {MAX_CLASSES}")
    labels, guesses = _paired(y, predicted, "metrics.confusion", "predicted")
    rows = _classes(labels, classes, "metrics.confusion: y")
    columns = _classes(guesses, classes, "metrics.confusion: predicted")
    counts = np.bincount(rows * classes + columns, minlength=classes**2)
    return Part.of_matrix(counts.reshape(classes, classes))


def _of_number(kind: str, number: float) -> Part | float:
    return Part.of_numbers(kind, [float(number)]) if math.isfinite(number) else math.nan


def _numbers(values: Any, argument: str) -> np.ma.MaskedArray[Any, Any]:
    mask = values.mask if isinstance(values, np.ma.MaskedArray) else np.ma.nomask
    if hasattr(values, "detach"):
        # This is a torch tensor. It may have a gradient, lie on a GPU, or have a type that numpy lacks.
        values = values.detach().cpu()
        if values.is_floating_point():
            values = values.double()
    try:
        array = np.asarray(values)
        if array.dtype.kind in "biuf":
            return np.ma.MaskedArray(array, mask)
        if array.dtype.kind not in "cmMSU":
            return np.ma.MaskedArray(array.astype(np.float64), mask)
    except (TypeError, ValueError):
        # The library's own message may quote a value.
        pass
    raise TypeError(f"{argument} holds something other than numbers; give an array of numbers")


def _paired(y: Any, other: Any, function: str, name: str) -> tuple[NDArray[Any], NDArray[Any]]:
    """Return both arguments as flat arrays, less masked rows. Their shapes may differ in axes of length 1."""
    labels = _numbers(y, f"{function}: y")
    values = _numbers(other, f"{function}: {name}")
    if labels.squeeze().shape != values.squeeze().shape and (labels.size or values.size):
        advice = "give one value for each label"
        if values.ndim > 1 and values.size > labels.size:
            example = "scores[:, 1]" if name == "scores" else "outputs.argmax(1)"
            advice += f", such as {example}"
        raise ValueError(f"{function}: y has the shape {labels.shape} and {name} {values.shape}; {advice}")
    is_kept = ~(np.ma.getmaskarray(labels).ravel() | np.ma.getmaskarray(values).ravel())
    return labels.data.ravel()[is_kept], values.data.ravel()[is_kept]


def _classes(values: NDArray[Any], count: int, argument: str) -> Integers:
    with np.errstate(invalid="ignore"):
        labels = values.astype(np.int64)
    if np.any(labels != values):
        raise ValueError(
            f"{argument} holds fractions or missing values; give classes, which are whole numbers from 0 to "
            f"{count - 1}"
        )
    if np.any((labels < 0) | (labels >= count)):
        raise ValueError(
            f"{argument} holds a class outside 0 to {count - 1}; number the classes from 0, and leave out "
            "the rows that have none"
        )
    return labels
