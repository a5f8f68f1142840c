"""Checks what a learner returned, and says what to change."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from fedkeel.api import Result
from fedkeel.pooling.parts import Part
from fedkeel.protocol.screening import screen
from fedkeel.protocol.tasks import Kind, Order, Outcome, Report
from fedkeel.scalars import as_number
from fedkeel.spec.learner import OptimizerState
from fedkeel.tensors.dtypes import Model
from fedkeel.tensors.returned import to_arrays


class BadResult(ValueError):
    """The learner returned something that cannot be sent."""


def to_report(order: Order, result: object, *, is_aborted: bool) -> Report:
    """Return a screened report, or raise BadResult. What an aborted task returns is not looked at."""
    if is_aborted:
        return Report(order, Outcome.ABORTED)
    method = "evaluate" if order.kind.scores else order.kind.value
    if result is None:
        return Report(order, Outcome.EMPTY, message=f"{method} returned None; return a fedkeel.Result")
    if not isinstance(result, Result):
        raise BadResult(f"{method} returned a {type(result).__name__}; return a fedkeel.Result")
    if order.kind.scores and result.state is not None:
        raise BadResult("evaluate returned state; only train can keep state")
    if result.sums is not None and order.kind is not Kind.ANSWER:
        raise BadResult(f"{method} returned sums, which nothing would add up; return them from answer")
    _require_dict(result.metrics, "metrics")
    if result.state is not None:
        _require_dict(result.state, "state")
    weight = as_number(result.weight)
    if weight is None:
        raise BadResult(f"the weight is {result.weight!r:.60}; return a single number")
    given = {str(name): value for name, value in result.metrics.items()}
    pooled = {name: value.for_sending() for name, value in given.items() if isinstance(value, Part)}
    numbers = {name: as_number(value) for name, value in given.items() if name not in pooled}
    left_out = sorted(name for name, number in numbers.items() if number is None)
    report = Report(
        order,
        Outcome.OK,
        weight=weight,
        metrics={name: number for name, number in numbers.items() if number is not None},
        pooled=pooled,
        saved_state=result.state is not None,
        message=f"metrics left out for not being single numbers: {', '.join(left_out)}" if left_out else "",
    )
    return screen(report)


def to_sums(sums: object) -> Model:
    """Turn `Result.sums` into arrays. A Python integer stays an integer, so that its total is exact."""
    if sums is None or (isinstance(sums, Mapping) and not sums):
        raise BadResult('answer returned no sums; return at least one, such as Result(sums={"rows": n})')
    arrays = {}
    for name, value in _require_dict(sums, "sums").items():
        if isinstance(value, int) and not -(2**63) <= value < 2**63:
            raise BadResult(f"the sum {name!r:.80} is too large for int64; return it as a float")
        arrays[name] = np.array(value) if isinstance(value, int | float) else value
    return to_arrays(arrays, "Result.sums")


def optimizer_state(result: Result, mode: OptimizerState) -> Model:
    if mode == "Reset":
        return {}
    if result.optimizer_state is None:
        raise BadResult(
            f"optimizerState is {mode}, and train returned no optimizer_state; add it to the Result"
        )
    return to_arrays(result.optimizer_state, "Result.optimizer_state")


def _require_dict(value: object, field: str) -> Mapping[Any, Any]:
    if not isinstance(value, Mapping):
        raise BadResult(f"Result.{field} is a {type(value).__name__}; return a dict")
    return value
