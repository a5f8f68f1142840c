"""The two losses: the labels that each takes, its derivatives, and its scores."""

import contextlib
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedkeel import metrics
from fedkeel.spec.trees import Objective, Trees
from fedkeel.tables.names import BadTable, column_key
from fedkeel.tables.table import MISSING_CODE, Numbers, Text
from fedkeel.tensors.dtypes import Array


@dataclass(frozen=True)
class Derivatives:
    """The loss's first and second derivative at each row, and the mean loss."""

    gradients: Array
    hessians: Array
    loss: float


def labels_in(target: Numbers | Text, settings: Trees) -> Array:
    """Return each row's label, with NaN where the target is missing."""
    if settings.positive:
        return _is_among(target, settings.positive)
    if isinstance(target, Text) and set(map(_comparable, target.categories)) <= {0, 1}:
        return _is_among(target, [1])
    advice = "list the site's marks for missing values in config.missing"
    if settings.objective == "Logistic":
        if isinstance(target, Text) or not np.isin(target.present(), (0, 1)).all():
            raise BadTable(
                f"the target {target.name!r} has values other than 0 and 1; list those that mean 1 in "
                f"spec.workflow.trees.positive, choose the objective SquaredError, or {advice}"
            )
    elif isinstance(target, Text):
        raise BadTable(f"the target {target.name!r} is text, and SquaredError needs numbers; {advice}")
    return target.values


def derivatives(objective: Objective, margins: Array, labels: Array) -> Derivatives:
    if objective == "SquaredError":
        errors = margins - labels
        return Derivatives(errors, np.ones(len(labels)), _mean(np.square(errors)))
    # This form cannot overflow, and it gives the probabilities and the loss from one exponential.
    odds = np.exp(-np.abs(margins))
    probabilities = np.where(margins >= 0, 1, odds) / (1 + odds)
    losses = np.log1p(odds) + np.maximum(margins, 0) - labels * margins
    return Derivatives(probabilities - labels, probabilities * (1 - probabilities), _mean(losses))


def scores(objective: Objective, margins: Array, labels: Array, base_margin: float) -> dict[str, Any]:
    """Return the metrics of a forest. The weighted mean of a plain one is its pooled value."""
    found: dict[str, Any] = {"loss": derivatives(objective, margins, labels).loss}
    if objective == "SquaredError":
        return found | {"mae": _mean(np.abs(margins - labels))}
    classes = labels.astype(np.int64)
    # A young forest's margins all lie near the base margin, and the grid of scores is finest near 0.
    return found | {
        "auroc": metrics.auroc(classes, margins - base_margin),
        "classes": metrics.confusion(classes, (margins > 0).astype(np.int64), classes=2),
    }


def _mean(values: Array) -> float:
    return float(values.sum()) / max(len(values), 1)


def _is_among(target: Numbers | Text, positive: list[int | str]) -> Array:
    wanted = {_comparable(str(value)) for value in positive}
    if isinstance(target, Numbers):
        is_positive = np.isin(target.values, [value for value in wanted if isinstance(value, float)])
        return np.where(np.isnan(target.values), np.nan, is_positive)
    label_of_code = np.array([_comparable(name) in wanted for name in target.categories], float)
    return np.where(target.codes == MISSING_CODE, np.nan, label_of_code[target.codes])


def _comparable(text: str) -> float | str:
    """Return a value in a form in which "Yes" equals "yes", and "1" equals "1.0" and "true"."""
    with contextlib.suppress(ValueError):
        return float(text)
    key = column_key(text)
    return {"true": 1.0, "false": 0.0}.get(key, key)
