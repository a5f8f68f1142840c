"""What TorchLearner does with a batch unless told otherwise."""

from collections.abc import Mapping
from typing import Any

import torch

from fedkeel.learning.torch_accuracy import Loss, accuracy, have_class_shapes, loss_and_accuracy

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")


def moved(batch: Any, device: torch.device) -> Any:
    if callable(getattr(batch, "to", None)):
        return batch.to(device)
    if isinstance(batch, Mapping):
        return {key: moved(value, device) for key, value in batch.items()}
    if isinstance(batch, list | tuple):
        parts = [moved(part, device) for part in batch]
        return getattr(batch, "_make", type(batch))(parts)
    return batch


def examples(batch: Any) -> int:
    """The length of the targets, or else of the first other part. A list has an entry per example."""
    if isinstance(batch, Mapping):
        parts = [*(batch[key] for key in _TARGET_KEYS if key in batch), *batch.values()]
    else:
        parts = [*batch[-1:], *batch] if isinstance(batch, list | tuple) else [batch]
    tensors: list[Any] = [part for part in parts if isinstance(part, torch.Tensor) and part.ndim]
    if found := tensors or [part for part in parts if isinstance(part, list | tuple)]:
        return len(found[0])
    if nested := [part for part in parts if isinstance(part, Mapping)]:
        return examples(nested[0])
    raise TypeError("a batch's examples cannot be counted; give weight= a function that counts them")


def score(module: torch.nn.Module, loss: Loss | None, batch: Any) -> dict[str, Any]:
    if loss is None:
        return _own_loss(module, batch)
    if isinstance(batch, Mapping):
        if not (key := next((key for key in _TARGET_KEYS if key in batch), None)):
            raise TypeError(
                f"a batch has the keys {list(batch)}; call its targets one of {', '.join(_TARGET_KEYS)}, "
                "or override training_step"
            )
        inputs, targets = {k: v for k, v in batch.items() if k != key}, batch[key]
        outputs = module(*inputs.values()) if len(inputs) == 1 else module(**inputs)
        outputs = getattr(outputs, "logits", outputs)
    elif isinstance(batch, list | tuple) and len(batch) >= 2:
        outputs, targets = module(*batch[:-1]), batch[-1]
    else:
        raise TypeError(
            f"a batch must be a tuple, (inputs, targets), or a dict, not this {type(batch).__name__}; "
            "or override training_step"
        )
    return loss_and_accuracy(loss, outputs, targets)


def _own_loss(module: torch.nn.Module, batch: Any) -> dict[str, Any]:
    try:
        if isinstance(batch, Mapping):
            outputs = module(**batch)
        else:
            outputs = module(*(batch if isinstance(batch, list | tuple) else [batch]))
    except TypeError as error:
        error.add_note("With no loss=, TorchLearner gives the module the whole batch.")
        raise
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", outputs)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise TypeError("the module returned no loss; give loss=, or put labels in the batch")
    logits: Any = getattr(outputs, "logits", None)
    labels: Any = batch.get("labels") if isinstance(batch, Mapping) else None
    if have_class_shapes(logits, labels) and logits.ndim == 2:
        return {"loss": loss, "accuracy": accuracy(logits, labels)}
    return {"loss": loss}
