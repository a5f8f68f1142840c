"""Turns what a script passes to `site.finish` into messages, and makes one result of all ranks'."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from fedkeel.api import Result
from fedkeel.pooling.parts import Part
from fedkeel.scalars import as_number
from fedkeel.scripts import state
from fedkeel.scripts.messages import Message
from fedkeel.tensors.dtypes import TensorError
from fedkeel.tensors.frameworks import is_tensor, to_array

_FROM_RANK_0 = {
    "weight": (
        "The ranks finish with different weights, and rank 0's counts for the site. "
        "Give the number of examples of the whole site"
    ),
    "pooled": (
        "The ranks finish with different pooled metrics, and only rank 0's count. "
        "Gather the predictions of all ranks first"
    ),
    "state": (
        "The ranks finish with different state, and every rank will go on from rank 0's. "
        "Keep only what is the same on all ranks"
    ),
}


def figures_of(result: Result) -> Message:
    """Return the weight and the metrics. A metric that is no number becomes None, and is left out."""
    weight = as_number(result.weight)
    if weight is None:
        raise TensorError(f"the weight is {result.weight!r:.60}; give a single number")
    for field, given in (("metrics", result.metrics), ("state", result.state)):
        if given is not None and not isinstance(given, Mapping):
            raise TensorError(f"Result.{field} is a {type(given).__name__}; give a dict")
    metrics = {}
    pooled = {}
    for name, value in (result.metrics or {}).items():
        if isinstance(value, Part):
            pooled[str(name)] = (value.kind, np.frombuffer(value.data, np.uint8))
        else:
            metrics[str(name)] = as_number(value)
    return {"weight": weight, "metrics": metrics, "pooled": pooled}


def with_arrays(values: Any) -> Any:
    """Return a dict with arrays in place of its tensors. The site checks whatever else it is or holds."""
    if not isinstance(values, Mapping):
        return values
    return {name: to_array(name, value) if is_tensor(value) else value for name, value in values.items()}


def summary_of(answer: Message) -> Message:
    """Return what rank 0 needs to know of a rank's answer. None stands for what the rank has not given."""
    kept = [answer["own"], answer["kept"]]
    return {
        "weight": answer["weight"],
        "metrics": answer["metrics"],
        "pooled": state.digest(answer["pooled"]) if answer["pooled"] else None,
        "state": state.digest(kept) if any(kept) else None,
    }


def merged(summaries: Sequence[Message | None]) -> tuple[Message, list[str]]:
    """Return the site's plain metrics, and notices of what else differs among the ranks that have finished.

    A plain metric is the ranks' weighted mean. That is right whether each has scored its own share of the
    data, or they have agreed on the value already.
    """
    first, *others = summaries
    assert first
    finished = [first, *filter(None, others)]
    metrics = {name: _mean(name, finished) for name in first["metrics"]}
    notices = [
        notice
        for field, notice in _FROM_RANK_0.items()
        if any(summary[field] not in (None, first[field]) for summary in finished)
    ]
    return metrics, notices


def _mean(name: str, summaries: Sequence[Message]) -> float | None:
    own: float | None = summaries[0]["metrics"][name]
    given = [(s["weight"], s["metrics"][name]) for s in summaries if s["metrics"].get(name) is not None]
    total_weight = math.fsum(weight for weight, _ in given)
    if own is None or not total_weight or all(value == own for _, value in given):
        return own
    return float(sum(weight * value for weight, value in given) / total_weight)
