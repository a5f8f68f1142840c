"""Finds the tensors that are tied to a site's local tensors: the same weights under another name."""

import gc
import sys
from collections.abc import Collection
from typing import Any

from fedkeel.tensors.aliases import aliases_of
from fedkeel.tensors.dtypes import Model


def other_names(local: Collection[str], model: Model) -> dict[str, str]:
    """Map each name that is tied to a local tensor, and is not in `local` itself, to that tensor's name."""
    found: dict[str, str] = {}
    for names in _tied_in_torch(model):
        original = next((name for name in names if name in local), None)
        if original:
            found |= {name: original for name in names if name not in local}
    return found | aliases_of({*local, *found}, model)


def _tied_in_torch(model: Model) -> list[list[str]]:
    """Return the groups of names that are one tensor in a live torch module that has all the model's names.

    The model alone may not show these ties, because copies of a `state_dict`'s tensors share no memory.
    """
    torch = sys.modules.get("torch")
    if not torch:
        return []
    modules = [found for found in gc.get_objects() if issubclass(type(found), torch.nn.Module)]
    for module in modules:
        tensors = _tensors_of(module)
        if not tensors.keys() >= model.keys():
            continue
        names_by_tensor: dict[int, list[str]] = {}
        for name in model:
            names_by_tensor.setdefault(id(tensors[name]), []).append(name)
        tied = [names for names in names_by_tensor.values() if len(names) > 1]
        if tied:
            return tied
    return []


def _tensors_of(module: Any) -> dict[str, Any]:
    try:
        parameters = module.named_parameters(remove_duplicate=False)
        return dict([*parameters, *module.named_buffers(remove_duplicate=False)])
    except (AttributeError, TypeError):
        # The module is not fully constructed, or its class overrides these methods with other arguments.
        return {}
