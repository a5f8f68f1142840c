"""Finds the other names of a site's local tensors."""

import gc
import sys
from collections.abc import Collection
from typing import Any

from fedkeel.tensors.aliases import aliases_of
from fedkeel.tensors.dtypes import Model


def other_names(local: Collection[str], model: Model) -> dict[str, str]:
    """By each other name, a local tensor that it is tied to."""
    found: dict[str, str] = {}
    for names in _tied_in_torch(model):
        if original := next((name for name in names if name in local), None):
            found |= {name: original for name in names if name not in local}
    return found | aliases_of({*local, *found}, model)


def _tied_in_torch(model: Model) -> list[list[str]]:
    """Copies of a `state_dict` share no memory, so the module that has the model's names is asked."""
    if not (torch := sys.modules.get("torch")):
        return []
    modules = [found for found in gc.get_objects() if issubclass(type(found), torch.nn.Module)]
    for module in modules:
        tensors = _tensors_of(module)
        if tensors.keys() >= model.keys():
            names: dict[int, list[str]] = {}
            for name in model:
                names.setdefault(id(tensors[name]), []).append(name)
            if tied := [group for group in names.values() if len(group) > 1]:
                return tied
    return []


def _tensors_of(module: Any) -> dict[str, Any]:
    try:
        parameters = module.named_parameters(remove_duplicate=False)
        return dict([*parameters, *module.named_buffers(remove_duplicate=False)])
    except (AttributeError, TypeError):
        # It is only half made, or of a kind that has its own ways.
        return {}
