"""torch's tensors and optimizers as named numpy arrays, and back."""

import copy
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from fedkeel.tensors.dtypes import BFLOAT16, Array, Model, dtype_named

_NUMBER = "#number"
"""Ends the name of a slot that the optimizer holds as a Python number."""


def to_numpy(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        # torch cannot hand this type to numpy, so its bits go across as integers.
        return tensor.view(torch.int16).numpy().view(dtype_named(BFLOAT16))
    return tensor.numpy()


def to_torch(array: Array) -> torch.Tensor:
    if array.dtype.name == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def read_slots(optimizer: torch.optim.Optimizer, module: torch.nn.Module) -> Model:
    """The optimizer's state, named PARAMETER/SLOT."""
    slots = {}
    for owner, parameter in _parameters(optimizer, module).items():
        for slot, value in optimizer.state.get(parameter, {}).items():
            if isinstance(value, torch.Tensor):
                slots[f"{owner}/{slot}"] = to_numpy(value.to_dense() if value.is_sparse else value)
            elif isinstance(value, int | float):
                slots[f"{owner}/{slot}{_NUMBER}"] = np.array(value)
            elif value is not None:
                raise TypeError(f"the optimizer's {slot} is a {type(value).__name__}, which cannot be kept")
    return slots


def load_slots(optimizer: torch.optim.Optimizer, module: torch.nn.Module, slots: Mapping[str, Array]) -> None:
    places = {owner: place for place, owner in enumerate(_parameters(optimizer, module))}
    state: dict[int, dict[str, Any]] = {}
    for name, array in slots.items():
        owner, _, slot = name.rpartition("/")
        value = array.item() if slot.endswith(_NUMBER) else to_torch(array.copy())
        state.setdefault(places[owner], {})[slot.removesuffix(_NUMBER)] = value
    optimizer.load_state_dict({"state": state, "param_groups": optimizer.state_dict()["param_groups"]})
    # Loading casts every slot to its parameter's type, although some are kept wider.
    parameters = list(_parameters(optimizer, module).values())
    for place, saved in state.items():
        loaded = optimizer.state[parameters[place]]
        for slot, value in saved.items():
            if isinstance(value, torch.Tensor) and loaded[slot].dtype != value.dtype:
                loaded[slot] = value.to(loaded[slot].device)


def live_tensors(
    optimizer: torch.optim.Optimizer, module: torch.nn.Module, *, with_frozen: bool
) -> dict[str, torch.Tensor]:
    """All that a step may change, whether or not it is in the `state_dict`."""
    held = dict(module.named_parameters()) | _parameters(optimizer, module)
    trained = {name: tensor for name, tensor in held.items() if tensor.requires_grad or with_frozen}
    return trained | dict(module.named_buffers())


def probe_slots(optimizer: torch.optim.Optimizer, module: torch.nn.Module) -> Model:
    """The slots that the optimizer will have. It makes them in a first step, which is undone."""
    parameters = [p for p in _parameters(optimizer, module).values() if p.requires_grad]
    before = [parameter.detach().clone() for parameter in parameters]
    for parameter in parameters:
        parameter.grad = torch.zeros_like(parameter)
    try:
        optimizer.step()
        return copy.deepcopy(read_slots(optimizer, module))
    finally:
        for parameter, values in zip(parameters, before, strict=True):
            parameter.grad = None
            parameter.data.copy_(values)


def _parameters(optimizer: torch.optim.Optimizer, module: torch.nn.Module) -> dict[str, torch.Tensor]:
    names = {id(parameter): name for name, parameter in module.named_parameters()}
    held = [parameter for group in optimizer.param_groups for parameter in group["params"]]
    return {names.get(id(parameter), f"#{place}"): parameter for place, parameter in enumerate(held)}
