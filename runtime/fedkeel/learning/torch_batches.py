"""What TorchLearner does with a batch unless told otherwise."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

Loss = Callable[[Any, Any], torch.Tensor]

_TARGET_KEYS = ("labels", "label", "targets", "target", "y")
_IGNORED_LABEL = -100
"""The default `ignore_index` of torch's losses."""


class Ratio(NamedTuple):
    """A metric with its own denominator, in place of the batch's weight."""

    hits: float
    total: float

    def __float__(self) -> float:
        return self.hits / self.total if self.total else 0.0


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
    """The length of the targets, or else of the first tensor."""
    if isinstance(batch, Mapping):
        likely = [batch[key] for key in _TARGET_KEYS if key in batch]
    else:
        likely = list(batch[-1:]) if isinstance(batch, list | tuple) else []
    if (first := next(_tensors([likely, batch]), None)) is None:
        raise TypeError("a batch holds no tensor by which to count its examples; give weight=")
    return len(first)


def score(module: torch.nn.Module, loss: Loss | None, batch: Any) -> dict[str, Any]:
    if loss is None:
        return _own_loss(module, batch)
    if isinstance(batch, Mapping):
        if not (key := next((key for key in _TARGET_KEYS if key in batch), None)):
            raise TypeError(
                f"a batch has the keys {list(batch)}; call its targets one of {', '.join(_TARGET_KEYS)}, "
                "or override training_step"
            )
        inputs, targets = {k: _narrowed(v, module) for k, v in batch.items() if k != key}, batch[key]
        outputs = module(*inputs.values()) if len(inputs) == 1 else module(**inputs)
        outputs = getattr(outputs, "logits", outputs)
    elif isinstance(batch, list | tuple) and len(batch) >= 2:
        outputs, targets = module(*(_narrowed(part, module) for part in batch[:-1])), batch[-1]
    else:
        raise TypeError(
            f"a batch must be a tuple, (inputs, targets), or a dict, not this {type(batch).__name__}; "
            "or override training_step"
        )
    return {"loss": loss(outputs, targets), **_accuracy(outputs, targets)}


def _own_loss(module: torch.nn.Module, batch: Any) -> dict[str, Any]:
    if isinstance(batch, Mapping):
        outputs = module(**{key: _narrowed(value, module) for key, value in batch.items()})
    else:
        outputs = module(
            *(_narrowed(p, module) for p in (batch if isinstance(batch, list | tuple) else [batch]))
        )
    loss = outputs.get("loss") if isinstance(outputs, Mapping) else getattr(outputs, "loss", outputs)
    if not isinstance(loss, torch.Tensor) or loss.numel() != 1:
        raise TypeError("the module returned no loss; give loss=, or put labels in the batch")
    logits = getattr(outputs, "logits", None)
    is_classifier = isinstance(batch, Mapping) and isinstance(logits, torch.Tensor) and logits.ndim == 2
    return {"loss": loss, **(_accuracy(logits, batch.get("labels")) if is_classifier else {})}


def _narrowed(value: Any, module: torch.nn.Module) -> Any:
    """Loaders give float32, which a module that is all of a 16-bit type would refuse."""
    if not isinstance(value, torch.Tensor) or value.dtype != torch.float32:
        return value
    dtypes = (parameter.dtype for parameter in module.parameters())
    first = next(dtypes, None)
    is_narrow = first in (torch.bfloat16, torch.float16) and all(dtype == first for dtype in dtypes)
    return value.to(first) if is_narrow else value


def _accuracy(outputs: object, targets: object) -> dict[str, Ratio]:
    """Only if the shapes are those of cross_entropy: scores (N, C, ...) for indices (N, ...)."""
    if not (
        isinstance(outputs, torch.Tensor)
        and isinstance(targets, torch.Tensor)
        and not targets.is_floating_point()
        and outputs.ndim > 1
        and outputs.shape[1] > 1
        and outputs.shape[:1] + outputs.shape[2:] == targets.shape
    ):
        return {}
    return {
        "accuracy": Ratio(int((outputs.argmax(1) == targets).sum()), int((targets != _IGNORED_LABEL).sum()))
    }


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor) and value.ndim:
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(part)
