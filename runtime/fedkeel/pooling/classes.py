"""Accuracy, precision, recall, F1 and Dice, from a confusion matrix whose rows are the true classes."""

import math

from fedkeel.limits import MAX_NAMED_CLASSES
from fedkeel.pooling.grid import Integers


def class_scores(matrix: Integers) -> dict[str, float]:
    """Return the scores that are defined, by the ending of their names.

    As in scikit-learn, a macro mean is over the classes that occur or are predicted, and counts 0/0 as 0.
    """
    hits = matrix.diagonal().tolist()
    actual = matrix.sum(axis=1)
    predicted = matrix.sum(axis=0)
    if not actual.any():
        return {}
    either = actual + predicted
    classes_seen = int((either > 0).sum())
    scores = {"/accuracy": sum(hits) / int(actual.sum())}
    # Dice and F1 are one formula, which segmentation and classification know by different names.
    denominators = {"precision": predicted, "recall": actual, "f1": either / 2, "dice": either / 2}
    for name, totals in denominators.items():
        by_class = {label: hits[label] / total for label, total in enumerate(totals.tolist()) if total}
        scores[f"/{name}/macro"] = math.fsum(by_class.values()) / classes_seen
        if len(matrix) <= MAX_NAMED_CLASSES:
            scores |= {f"/{name}/{label}": value for label, value in by_class.items()}
    return scores
