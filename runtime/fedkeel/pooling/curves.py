"""AUROC, average precision and the ROC curve, from one histogram of scores for each class.

The definitions are scikit-learn's. Where cells overlap, the order of their rows is unknown. So each figure
comes with its greatest possible error, which is found by putting those rows in the best and the worst order.
"""

from dataclasses import dataclass

import numpy as np

from fedkeel.pooling.grid import Histogram

AUROC_TOLERANCE = 0.002
PRECISION_TOLERANCE = 0.02
"""The average precision depends on the order of the few highest scores, so its error is the larger one."""
_ROC_POINTS = 101
_ROC_DIGITS = 4


@dataclass(frozen=True)
class Estimate:
    """A figure, and how far from it the figure of the exact scores can be."""

    value: float
    max_error: float
    tolerance: float
    """A greater error than this shows that the scores are bunched.

    Among few rows, two scores that share a cell by chance already cause a large error. That is allowed for.
    """


def area_under_roc(negatives: Histogram, positives: Histogram) -> Estimate:
    """The share of pairs of a positive and a negative row in which the positive scores higher.

    A tie counts as half.
    """
    wrong = negatives.surely_above(positives)
    overlapping = negatives.not_below(positives) - wrong
    unknown = overlapping - negatives.tied_with(positives)
    value = 1 - np.average(wrong + overlapping / 2, weights=positives.counts) / negatives.rows
    max_error = np.average(unknown / 2, weights=positives.counts) / negatives.rows
    one_pair = 1 / (negatives.rows * positives.rows)
    return Estimate(float(value), float(max_error), max(AUROC_TOLERANCE, one_pair))


def average_precision(negatives: Histogram, positives: Histogram) -> Estimate:
    """The mean, over the positive rows, of the precision among the rows that score at least as high."""
    # A positive row always counts itself.
    fewest_hits = positives.surely_above(positives) + np.maximum(positives.tied_with(positives), 1)
    most_hits = positives.not_below(positives)
    fewest_misses = negatives.surely_above(positives) + negatives.tied_with(positives)
    most_misses = negatives.not_below(positives)

    def mean_precision(hits: np.ndarray, misses: np.ndarray) -> float:
        return float(np.average(hits / (hits + misses), weights=positives.counts))

    value = mean_precision(fewest_hits / 2 + most_hits / 2, fewest_misses / 2 + most_misses / 2)
    lowest = mean_precision(fewest_hits, most_misses)
    highest = mean_precision(most_hits, fewest_misses)
    one_row = 1 / positives.rows
    return Estimate(value, max(value - lowest, highest - value), max(PRECISION_TOLERANCE, one_row))


def roc_points(negatives: Histogram, positives: Histogram) -> list[tuple[float, float]]:
    """Return false and true positive rates from (0, 0) to (1, 1), evenly spaced along the curve."""
    falling = np.union1d(negatives.cells, positives.cells)[::-1]
    points = np.zeros((len(falling) + 1, 2))
    for column, histogram in enumerate((negatives, positives)):
        counts = np.zeros(len(falling), np.int64)
        counts[np.searchsorted(-falling, -histogram.cells)] = histogram.counts
        points[1:, column] = np.cumsum(counts) / histogram.rows
    if len(points) > _ROC_POINTS:
        travelled = points.sum(axis=1)
        points = points[np.unique(np.searchsorted(travelled, np.linspace(0, 2, _ROC_POINTS)))]
    return [(false, true) for false, true in points.round(_ROC_DIGITS).tolist()]
