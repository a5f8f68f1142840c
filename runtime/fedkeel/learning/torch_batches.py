"""TorchLearner's default ways to move a batch to a device, count its examples and score it."""

from collections.abc import Mapping
from typing import Any

import torch

from fedkeel.learning.torch_accuracy import Loss, accuracy, have_class_shapes, loss_and_accuracy

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")


def moved(batch: Any, device: torch.device) -> Any:
    """Return the batch with all of its tensors on the device."""
    if callable(getattr(batch, "to", None)):
        return batch.to(device)
    if isinstance(batch, Mapping):
        return {key: moved(value, device) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        parts = [moved(part, device) for part in batch]
        # A named tuple is built from a sequence with `_make`.
        build = getattr(batch, "_make", type(batch))
        return build(parts)
    return batch


def examples(batch: Any) -> int:
    """Count a batch's examples, as the length of its targets or else of its first other part.

    Tensors are tried first, then lists, which are taken to have an entry per example, then a nested dict.
    """
    parts = _parts_with_targets_first(batch)
    for part in parts:
        if isinstance(part, torch.Tensor) and part.ndim:
            return len(part)
    for part in parts:
        if isinstance(part, list | tuple):
            return len(part)
    for part in parts:
        if isinstance(part, Mapping):
            return examples(part)
    raise TypeError("a batch's examples cannot be counted; give weight= a function that counts them")


def _parts_with_targets_first(batch: Any) -> list[Any]:
    if isinstance(batch, Mapping):
        targets = [batch[key] for key in _TARGET_KEYS if key in batch]
        return [*targets, *batch.values()]
    if isinstance(batch, list | tuple):
        return [*batch[-1:], *batch]
    return [batch]


def score(
    module: torch.nn.Module, loss: Loss | None, batch: Any, *, with_accuracy: bool = True
) -> dict[str, Any]:
    """Run the module on a batch. Return its `loss`, and its `accuracy` where that has a meaning."""
    if loss is None:
        return _own_loss(module, batch, with_accuracy)
    if isinstance(batch, Mapping):
        target_key = next((key for key in _TARGET_KEYS if key in batch), None)
        if target_key is None:
            raise TypeError(
                f"a batch has the keys {list(batch)}; call its targets one of {', '.join(_TARGET_KEYS)}, "
                "or override training_step"
            )
        inputs = {key: value for key, value in batch.items() if key != target_key}
        targets = batch[target_key]
        outputs = module(*inputs.values()) if len(inputs) == 1 else module(**inputs)
        outputs = getattr(outputs, "logits", outputs)
    elif isinstance(batch, list | tuple) and len(batch) >= 2:
        outputs = module(*batch[:-1])
        targets = batch[-1]
    else:
        raise TypeError(
            f"a batch must be a tuple, (inputs, targets), or a dict, not this {type(batch).__name__}; "
            "or override training_step"
        )
    if not with_accuracy:
        return {"loss": loss(outputs, targets)}
    return loss_and_accuracy(loss, outputs, targets)


def _own_loss(module: torch.nn.Module, batch: Any, with_accuracy: bool) -> dict[str, Any]:
    """Score a batch with a module that computes its own loss, as Hugging Face's do."""
    try:
        if isinstance(batch, Mapping):
            outputs = module(**batch)
        elif isinstance(batch, list | tuple):
            outputs = module(*batch)
        else:
            outputs = module(batch)
    except TypeError as error:
        error.add_note("With no loss=, TorchLearner gives the module the whole batch.")
        raise
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", outputs)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise TypeError("the module returned no loss; give loss=, or put labels in the batch")
    logits: Any = getattr(outputs, "logits", None)
    labels: Any = batch.get("labels") if isinstance(batch, Mapping) else None
    if with_accuracy and have_class_shapes(logits, labels) and logits.ndim == 2:
        return {"loss": loss, "accuracy": accuracy(logits, labels)}
    return {"loss": loss}
