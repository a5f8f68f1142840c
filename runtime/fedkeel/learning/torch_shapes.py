"""Gives a module's tensors their final shapes, which lazy and quantizing layers take from the first batch."""

import copy
from collections.abc import Callable

import torch
from torch.nn.parameter import is_lazy

from fedkeel.tensors.dtypes import TensorError


def settle_shapes(module: torch.nn.Module, run_a_batch: Callable[[], None]) -> None:
    """Statistics that the batch changes are put back, so that model 0 does not tell of the site's data."""
    lazy_layers = [layer for layer in module.modules() if _lazy_entries(layer, recurse=False)]
    is_quantizing = any(hasattr(layer, "activation_post_process") for layer in module.modules())
    if not (lazy_layers or is_quantizing):
        return
    before = {name: buffer.clone() for name, buffer in module.named_buffers() if not is_lazy(buffer)}
    extras = {
        layer: copy.deepcopy(layer.get_extra_state()) for layer in module.modules() if has_extra_state(layer)
    }
    module.train()
    failure = None
    try:
        # With no gradients, a `training_step` that would train by itself fails at `backward` instead.
        with torch.no_grad():
            run_a_batch()
    except RuntimeError as error:
        failure = error
    if left := _lazy_entries(module, recurse=True):
        cause = f", which failed with: {failure}" if failure else ""
        raise TensorError(
            f"the module's entry {left[0]!r} has no shape even after a batch{cause}; "
            "give its layer a size, or run the module once before handing it to TorchLearner"
        )
    for layer, extra in extras.items():
        layer.set_extra_state(extra)
    with torch.no_grad():
        for name, buffer in module.named_buffers():
            if name in before and before[name].numel() == buffer.numel():
                buffer.copy_(before[name].reshape(buffer.shape))
    for layer in lazy_layers:
        getattr(layer, "reset_running_stats", lambda: None)()


def has_extra_state(layer: torch.nn.Module) -> bool:
    """Whether the layer both gives extra state and takes it back."""
    kind, base = type(layer), torch.nn.Module
    return (
        kind.get_extra_state is not base.get_extra_state and kind.set_extra_state is not base.set_extra_state
    )


def _lazy_entries(module: torch.nn.Module, *, recurse: bool) -> list[str]:
    entries = [*module.named_parameters(recurse=recurse), *module.named_buffers(recurse=recurse)]
    return [name for name, tensor in entries if is_lazy(tensor)]
