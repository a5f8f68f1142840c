"""Gives a module's tensors their final shapes, which lazy and quantizing layers take from the first batch."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from fedkeel.tensors.dtypes import TensorError


def settle_shapes(module: torch.nn.Module, run_a_batch: Callable[[], None]) -> None:
    """Run one batch through the module if it has lazy or quantizing layers.

    Statistics that the batch changes are put back, so that model 0 reveals nothing about the site's data.
    """
    lazy_layers: list[Any] = [layer for layer in module.modules() if _lazy_entries(layer, recurse=False)]
    is_quantizing = any(hasattr(layer, "activation_post_process") for layer in module.modules())
    if not (lazy_layers or is_quantizing):
        return
    buffers = {name: buffer.clone() for name, buffer in module.named_buffers() if not is_lazy(buffer)}
    extras = {
        layer: copy.deepcopy(layer.get_extra_state()) for layer in module.modules() if has_extra_state(layer)
    }
    _run_and_require_shapes(module, run_a_batch)
    for layer, extra in extras.items():
        layer.set_extra_state(extra)
    with torch.no_grad():
        for name, buffer in module.named_buffers():
            if name in buffers and buffers[name].numel() == buffer.numel():
                buffer.copy_(buffers[name].reshape(buffer.shape))
    for layer in lazy_layers:
        if hasattr(layer, "reset_running_stats"):
            layer.reset_running_stats()


def _run_and_require_shapes(module: torch.nn.Module, run_a_batch: Callable[[], None]) -> None:
    module.train()
    failure = None
    try:
        # Gradients are off, so a `training_step` that runs backward itself fails there and trains nothing.
        # By then its forward pass has given the shapes.
        with torch.no_grad():
            run_a_batch()
    except RuntimeError as error:
        failure = error
    if still_lazy := _lazy_entries(module, recurse=True):
        cause = f", which failed with: {failure}" if failure else ""
        raise TensorError(
            f"the module's entry {still_lazy[0]!r} has no shape even after a batch{cause}; "
            "give its layer a size, or run the module once before handing it to TorchLearner"
        )


def has_extra_state(layer: torch.nn.Module) -> bool:
    """Return whether the layer overrides both `get_extra_state` and `set_extra_state`."""
    has_getter = type(layer).get_extra_state is not torch.nn.Module.get_extra_state
    has_setter = type(layer).set_extra_state is not torch.nn.Module.set_extra_state
    return has_getter and has_setter


def _lazy_entries(module: torch.nn.Module, *, recurse: bool) -> list[str]:
    entries = [*module.named_parameters(recurse=recurse), *module.named_buffers(recurse=recurse)]
    return [name for name, tensor in entries if is_lazy(tensor)]
