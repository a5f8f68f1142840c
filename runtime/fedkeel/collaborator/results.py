"""Checks what a learner returned, and says how to mend it."""

from collections.abc import Mapping

from fedkeel.api import Result
from fedkeel.protocol.tasks import Order, Outcome, Report
from fedkeel.scalars import as_number
from fedkeel.spec.schema import OptimizerState
from fedkeel.tensors.dtypes import Bytes, Model
from fedkeel.tensors.layout import Layout
from fedkeel.tensors.returned import require_fit, to_model


class BadResult(ValueError):
    """The learner returned something that cannot be sent."""


def to_report(order: Order, result: object) -> Report:
    method = "evaluate" if order.kind.scores else "train"
    if result is None:
        return Report(order, Outcome.EMPTY, message=f"{method} returned None; return a fedkeel.Result")
    if not isinstance(result, Result):
        raise BadResult(f"{method} returned a {type(result).__name__}; return a fedkeel.Result")
    if order.kind.scores and result.state is not None:
        raise BadResult("evaluate returned state; only train can keep state")
    for name, value in (("metrics", result.metrics), ("state", {} if result.state is None else result.state)):
        if not isinstance(value, Mapping):
            raise BadResult(f"Result.{name} is a {type(value).__name__}; return a dict")
    if (weight := as_number(result.weight)) is None:
        raise BadResult(f"the weight is {result.weight!r:.60}; return a single number")
    numbers = {str(name): as_number(value) for name, value in result.metrics.items()}
    left_out = sorted(name for name, number in numbers.items() if number is None)
    return Report(
        order,
        Outcome.OK,
        weight=weight,
        metrics={name: number for name, number in numbers.items() if number is not None},
        saved_state=result.state is not None,
        message=f"metrics left out for not being single numbers: {', '.join(left_out)}" if left_out else "",
    )


def optimizer_state(result: Result, mode: OptimizerState) -> Model:
    if mode == "Reset":
        return {}
    if result.optimizer_state is None:
        raise BadResult(
            f"optimizerState is {mode}, and train returned no optimizer_state; add it to the Result"
        )
    return to_model(result.optimizer_state, "Result.optimizer_state")


def write_model(model: Model, layout: Layout, buffer: Bytes) -> None:
    require_fit(model, layout)
    layout.gather(model, buffer)
