"""Server optimizers (Reddi et al., https://arxiv.org/abs/2003.00295), with d = combination - x:

    SGD       m = momentum*m + rate*d                 x += m
    adaptive  m = beta1*m + (1 - beta1)*d             x += rate * c * m / (sqrt(v) + tau)
    Adagrad   v += d^2
    Adam      v = beta2*v + (1 - beta2)*d^2
    Yogi      v -= (1 - beta2) * d^2 * sign(v - d^2)

c is 1, or with bias correction sqrt(1 - beta2^t) / (1 - beta1^t), t from 1. Steps are made in float64.
"""

import math
from collections.abc import Mapping

import numpy as np

from fedkeel.aggregation.schedules import scheduled_rate
from fedkeel.spec.aggregation import Optimizer
from fedkeel.tensors.dtypes import Array, Model
from fedkeel.tensors.stored import StoredTensor

Slots = dict[str, StoredTensor]
"""One tensor's optimizer state, flat. It is float32 unless the tensor is float64."""


def is_plain(spec: Optimizer) -> bool:
    """Whether the next model is always the combination itself."""
    return spec.name == "SGD" and not (spec.momentum or spec.schedule) and spec.learning_rate in (None, 1)


def optimize(
    spec: Optimizer, step: int, x: Array, target: Array, slots: Mapping[str, Array]
) -> tuple[Array, Model]:
    """Return one block's next values and next slots, in float64. The arguments are left as they are.

    `slots` is empty before the first step.
    """
    default_rate = 1 if spec.name == "SGD" else 0.01
    rate = scheduled_rate(_or(spec.learning_rate, default_rate), spec.schedule, step)
    starts = first_values(spec)
    if not starts and rate == 1:
        # Return the target itself, because x + (target - x) may differ from it by rounding.
        return target, {}
    change = _sgd if spec.name == "SGD" else _adaptive
    here = x.astype(np.float64)
    if slots:
        state = {name: slots[name].astype(np.float64) for name in starts}
    else:
        state = {name: np.full_like(here, value) for name, value in starts.items()}
    here += change(spec, rate, step + 1, target - here, state)
    return here, state


def first_values(spec: Optimizer) -> dict[str, float]:
    """The slots that this optimizer has, each with the value that it starts from."""
    if spec.name != "SGD":
        return {"m": 0.0, "v": spec.initial_accumulator or 0.0}
    if spec.momentum:
        return {"m": 0.0}
    return {}


def _sgd(spec: Optimizer, rate: float, _: int, delta: Array, state: Model) -> Array:
    if not spec.momentum:
        return rate * delta
    state["m"] = spec.momentum * state["m"] + rate * delta
    return state["m"]


def _adaptive(spec: Optimizer, rate: float, t: int, delta: Array, state: Model) -> Array:
    beta1 = _or(spec.beta1, 0 if spec.name == "Adagrad" else 0.9)
    beta2 = _or(spec.beta2, 0.99)
    squared = delta * delta
    v = state["v"]
    if spec.name == "Adagrad":
        v = v + squared
    elif spec.name == "Adam":
        v = beta2 * v + (1 - beta2) * squared
    else:
        v = v - (1 - beta2) * squared * np.sign(v - squared)
    state["m"] = beta1 * state["m"] + (1 - beta1) * delta
    state["v"] = v
    correction = math.sqrt(1 - beta2**t) / (1 - beta1**t) if spec.bias_correction else 1
    change: Array = rate * correction * state["m"] / (np.sqrt(v) + _or(spec.tau, 0.001))
    return change


def _or(value: float | None, default: float) -> float:
    return default if value is None else value
