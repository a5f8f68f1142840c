"""Checks what a learner returned, and says how to mend it."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from fedkeel.api import Result
from fedkeel.rounds.tasks import Kind, Order, Outcome, Report
from fedkeel.tensors.dtypes import Array, Bytes, Model, is_float
from fedkeel.tensors.layout import Layout


class BadResult(ValueError):
    """The learner returned something that cannot be sent."""


def to_report(order: Order, result: object) -> Report:
    if not isinstance(result, Result):
        raise BadResult(f"{order.kind} returned a {type(result).__name__}; return a fedkeel.Result")
    if order.kind is Kind.EVALUATE and result.state is not None:
        raise BadResult("evaluate returned state; only train can keep state")
    for name, value in (("metrics", result.metrics), ("state", {} if result.state is None else result.state)):
        if not isinstance(value, Mapping):
            raise BadResult(f"Result.{name} is a {type(value).__name__}; return a dict")
    return Report(
        order,
        Outcome.OK,
        weight=_number("the weight", result.weight),
        metrics={str(name): _number(f"metric {name!r}", value) for name, value in result.metrics.items()},
        saved_state=result.state is not None,
    )


def to_model(value: object, source: str) -> Model:
    if not isinstance(value, Mapping):
        raise BadResult(f"{source} is a {type(value).__name__}; return a dict of name -> numpy array")
    return {name: _tensor(name, tensor) for name, tensor in value.items()}


def initial_layout(model: Model, buffers: Collection[str]) -> Layout:
    if unknown := [name for name in buffers if name not in model]:
        raise BadResult(f"buffers() names {unknown[0]!r}, which is not in the initial model")
    return Layout.of(model, set(buffers))


def write_model(model: Model, layout: Layout, buffer: Bytes) -> None:
    """Floats are rounded to the model's type, since numpy widens them readily. Nothing else is."""
    layout.require_names(model)
    for name, target in layout.views(buffer).items():
        tensor = model[name]
        if tensor.shape != target.shape:
            raise BadResult(f"tensor {name!r} has shape {tensor.shape}, but the model's has {target.shape}")
        if tensor.dtype.name != target.dtype.name and not (is_float(tensor.dtype) and is_float(target.dtype)):
            raise BadResult(
                f"tensor {name!r} is {tensor.dtype.name}; convert it to the model's {target.dtype.name}"
            )
        with np.errstate(over="ignore"):
            np.copyto(target, tensor, casting="unsafe")


def _tensor(name: object, value: object) -> Array:
    if not isinstance(name, str):
        raise BadResult(f"a tensor is named {name!r}; use text for names")
    if not isinstance(value, np.ndarray | np.generic):
        hint = " (for torch, .detach().cpu().numpy())" if hasattr(value, "detach") else ""
        raise BadResult(f"tensor {name!r} is a {type(value).__name__}; return a numpy array{hint}")
    return np.asarray(value)


def _number(what: str, value: Any) -> float:
    try:
        if not isinstance(value, str | bytes):
            return float(value)
    except (TypeError, ValueError, RuntimeError, OverflowError):
        pass
    raise BadResult(f"{what} is {value!r:.60}; return a single number")
