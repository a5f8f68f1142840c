"""Converts torch's tensors and the state of its optimizers to named numpy arrays, and back.

A slot is one piece of an optimizer's state for one parameter, such as Adam's `exp_avg`. The slot's owner is
the name of that parameter.
"""

import copy
import functools
import inspect
import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from fedkeel.tensors.dtypes import DTYPE_NAMES, Array, Model
from fedkeel.tensors.frameworks import to_numpy, to_torch

Optimizers = Sequence[torch.optim.Optimizer]

_NUMBER = "#number"
"""Ends the name of a slot that the optimizer holds as a Python number."""
_LENGTH = "#length"
_ITEM = "#item"
"""A slot that is a list is stored as SLOT#length, and its items as SLOT#item0, SLOT#item1 and so on."""


class FreshStates:
    """Resets an optimizer that is used in several rounds to the state that it had at first.

    The user's function may return the same optimizer every time. Opacus's, for one, cannot be made twice.
    """

    def __init__(self) -> None:
        self._states: weakref.WeakKeyDictionary[Any, dict[Any, Any]] = weakref.WeakKeyDictionary()

    def reset(self, optimizers: Optimizers) -> None:
        for optimizer in map(inner_optimizer, optimizers):
            state = getattr(optimizer, "state", {})
            if optimizer in self._states:
                state.clear()
                state.update(_copied(self._states[optimizer]))
            else:
                self._states[optimizer] = _copied(state)


def _copied(state: Mapping[Any, Any]) -> dict[Any, Any]:
    return {parameter: copy.deepcopy(slots) for parameter, slots in state.items()}


def is_plain_tensor(value: object) -> bool:
    """Return whether the value is a dense tensor, of a type that can travel."""
    if not isinstance(value, torch.Tensor):
        return False
    return value.layout == torch.strided and str(value.dtype).removeprefix("torch.") in DTYPE_NAMES


def inner_optimizer(optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
    """Return the optimizer that Opacus has wrapped in this one, or else this one."""
    return getattr(optimizer, "original_optimizer", optimizer)


def needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether the optimizer computes the loss several times in a step, as LBFGS does."""
    step = optimizer.step
    if inspect.ismethod(step) and "step" not in vars(optimizer):
        return _class_step_needs_closure(step.__func__)
    return _step_needs_closure(step)


@functools.lru_cache
def _class_step_needs_closure(step: Callable[..., Any]) -> bool:
    """Remember the answer for a class's method, because every round makes a new optimizer."""
    return _step_needs_closure(step)


def _step_needs_closure(step: Callable[..., Any]) -> bool:
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


def read_slots(optimizers: Optimizers, module: torch.nn.Module) -> Model:
    """Return the optimizers' state as arrays named PARAMETER/SLOT."""
    slots: Model = {}
    for optimizer, parameters in zip(optimizers, _named_parameters(optimizers, module), strict=True):
        for owner, parameter in parameters.items():
            for slot, value in optimizer.state.get(parameter, {}).items():
                slots |= _as_arrays(f"{owner}/{slot}", value)
    return slots


def _as_arrays(name: str, value: object) -> Model:
    if value is None:
        return {}
    if isinstance(value, torch.Tensor):
        return {name: to_numpy(value.to_dense() if value.is_sparse else value)}
    if isinstance(value, int | float):
        return {f"{name}{_NUMBER}": np.array(value)}
    if isinstance(value, list) and _ITEM not in name:
        arrays = {f"{name}{_LENGTH}": np.array(len(value))}
        for place, item in enumerate(value):
            arrays |= _as_arrays(f"{name}{_ITEM}{place}", item)
        return arrays
    raise TypeError(
        f"the optimizer's {name} is a {type(value).__name__}, which cannot be kept; use optimizerState: Reset"
    )


def load_slots(optimizers: Optimizers, module: torch.nn.Module, slots: Mapping[str, Array]) -> None:
    """Replace the optimizers' state with arrays that `read_slots` returned."""
    saved = _slots_by_parameter(slots)
    for optimizer, parameters in zip(optimizers, _named_parameters(optimizers, module), strict=True):
        own = {owner: saved.pop(owner) for owner in parameters if owner in saved}
        state = {place: own[owner] for place, owner in enumerate(parameters) if owner in own}
        optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
        # torch has cast every slot to its parameter's type. Undo that, since some optimizers use a wider one.
        for owner, values in own.items():
            loaded = optimizer.state[parameters[owner]]
            for slot, value in values.items():
                if isinstance(value, torch.Tensor) and loaded[slot].dtype != value.dtype:
                    loaded[slot] = value.to(loaded[slot].device)
    if saved:
        raise ValueError(
            f"the optimizer's saved state is for {min(saved)!r}, which the optimizer does not hold"
        )


def _slots_by_parameter(slots: Mapping[str, Array]) -> dict[str, dict[str, Any]]:
    found: dict[str, dict[str, Any]] = {}
    # A list has to be made before its items are put in.
    for name in sorted(slots, key=lambda name: not name.endswith(_LENGTH)):
        owner, _, slot = name.rpartition("/")
        values = found.setdefault(owner, {})
        array = slots[name]
        if slot.endswith(_LENGTH):
            values[slot.removesuffix(_LENGTH)] = [None] * int(array)
            continue
        value = array.item() if slot.endswith(_NUMBER) else to_torch(array.copy())
        slot, is_item, place = slot.removesuffix(_NUMBER).partition(_ITEM)
        if is_item:
            values[slot][int(place)] = value
        else:
            values[slot] = value
    return found


def renamed_slots(slots: Mapping[str, Array], names: Mapping[str, str]) -> Model:
    """Return the slots with their parameters renamed. `names` maps a parameter's old name to its new one."""
    renamed = {}
    for name, array in slots.items():
        owner, _, slot = name.rpartition("/")
        renamed[f"{names.get(owner, owner)}/{slot}"] = array
    return renamed


def live_tensors(
    optimizers: Optimizers, module: torch.nn.Module, *, with_frozen: bool
) -> dict[str, torch.Tensor]:
    """Return every tensor that a step may change, whether or not it is in the `state_dict`."""
    held: dict[str, torch.Tensor] = dict(module.named_parameters())
    for parameters in _named_parameters(optimizers, module):
        held |= parameters
    trained = {name: tensor for name, tensor in held.items() if tensor.requires_grad or with_frozen}
    return trained | dict(module.named_buffers())


def probe_slots(optimizers: Optimizers, module: torch.nn.Module) -> Model:
    """Return the slots that the optimizers will have.

    An optimizer makes its slots in its first step, so a step is taken with zero gradients and then undone.
    """
    for optimizer, held in zip(optimizers, _named_parameters(optimizers, module), strict=True):
        if needs_closure(optimizer):
            raise TypeError(
                f"the state of {type(optimizer).__name__} is a history of one site's steps, which cannot be "
                "averaged; use optimizerState: ContinueLocal or Reset"
            )
        trained = [parameter for parameter in held.values() if parameter.requires_grad]
        _step_and_undo(inner_optimizer(optimizer), trained)
    return copy.deepcopy(read_slots(optimizers, module))


def _step_and_undo(optimizer: torch.optim.Optimizer, parameters: Sequence[torch.Tensor]) -> None:
    before = [parameter.detach().clone() for parameter in parameters]
    for parameter in parameters:
        zeros = torch.zeros_like(parameter)
        parameter.grad = zeros.to_sparse(1) if isinstance(optimizer, torch.optim.SparseAdam) else zeros
    try:
        optimizer.step()
    finally:
        for parameter, values in zip(parameters, before, strict=True):
            parameter.grad = None
            parameter.data.copy_(values)


def _named_parameters(optimizers: Optimizers, module: torch.nn.Module) -> list[dict[str, torch.Tensor]]:
    """Return each optimizer's parameters by name.

    A parameter that is not the module's is named by its position among those of all the optimizers.
    """
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    positions = itertools.count()
    found = []
    for optimizer in optimizers:
        named = {}
        for parameter in parameters_of(optimizer):
            position = next(positions)
            named[names.get(id(parameter), f"#{position}")] = parameter
        found.append(named)
    return found


def parameters_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
