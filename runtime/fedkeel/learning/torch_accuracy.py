"""Accuracy, where it means something: if the loss treats the module's outputs as scores of classes.

Shapes cannot tell, because embeddings with their labels have the same ones. A loss may be any function, so
the torch functions that it calls are watched. That also finds the `ignore_index` that it uses.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

Loss = Callable[[Any, Any], torch.Tensor]

_DEFAULT_IGNORE_INDEX = -100
_CLASS_LOSSES = ("cross_entropy", "nll_loss", "multi_margin_loss")
_OVER_CLASSES = ("softmax", "log_softmax", "logsumexp", "gather")
"""What a loss that is written by hand, such as a focal one, does with scores of classes."""
_MIXING = ("matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "addmm", "linear", "einsum", "cdist", "inner")
"""The columns of their results are no longer those of the outputs."""


class Ratio(NamedTuple):
    """A metric with its own denominator, in place of the batch's weight."""

    hits: float
    total: float

    def __float__(self) -> float:
        return self.hits / self.total if self.total else 0.0


def loss_and_accuracy(loss: Loss, outputs: Any, targets: Any) -> dict[str, Any]:
    if not have_class_shapes(outputs, targets):
        return {"loss": loss(outputs, targets)}
    with _Watch(outputs, targets) as watch:
        value = loss(outputs, targets)
    use = watch.by_a_loss or watch.by_hand
    return {"loss": value, "accuracy": accuracy(*use)} if use else {"loss": value}


def have_class_shapes(scores: object, targets: object) -> bool:
    """Whether the shapes are those of cross_entropy: scores (N, C, ...) for indices (N, ...)."""
    return (
        isinstance(scores, torch.Tensor)
        and isinstance(targets, torch.Tensor)
        and not targets.is_floating_point()
        and scores.ndim > 1
        and scores.shape[1] > 1
        and scores.shape[:1] + scores.shape[2:] == targets.shape
    )


def accuracy(scores: torch.Tensor, targets: torch.Tensor, ignore_index: int = _DEFAULT_IGNORE_INDEX) -> Ratio:
    """A target that is no class at all, such as 255 among 21 classes, is unlabelled too."""
    targets = targets.long()
    is_labelled = (targets != ignore_index) & (targets >= 0) & (targets < scores.shape[1])
    return Ratio(int(((scores.argmax(1) == targets) & is_labelled).sum()), int(is_labelled.sum()))


class _Use(NamedTuple):
    scores: torch.Tensor
    targets: torch.Tensor
    ignore_index: int = _DEFAULT_IGNORE_INDEX


class _Watch(TorchFunctionMode):
    """Follows the outputs through a loss, as long as a column stays a column."""

    def __init__(self, outputs: torch.Tensor, targets: torch.Tensor) -> None:
        super().__init__()
        self._outputs = outputs
        self._targets = targets
        self._followed = [outputs]
        self.by_a_loss: _Use | None = None
        self.by_hand: _Use | None = None

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        source = next((a for a in args if any(a is tensor for tensor in self._followed)), None)
        if source is None:
            return result
        name = getattr(func, "__name__", "")
        if name in _CLASS_LOSSES:
            self.by_a_loss = self.by_a_loss or self._use_in_a_loss(source, args[1], kwargs or {})
        elif name in _OVER_CLASSES and self._outputs.shape[1] in source.shape[1:]:
            self.by_hand = _Use(self._outputs, self._targets)
        # A new dimension is how a loss pairs examples with one another.
        if isinstance(result, torch.Tensor) and name not in _MIXING and 1 < result.ndim <= source.ndim:
            self._followed.append(result)
        return result

    def _use_in_a_loss(self, scores: torch.Tensor, targets: torch.Tensor, options: dict[str, Any]) -> _Use:
        if not have_class_shapes(scores, targets):
            # Its targets are probabilities, as with mixup.
            return _Use(self._outputs, self._targets)
        # A loss may shift the scores, which prediction does not. If it reshapes or masks them, its own count.
        is_rearranged = (scores.shape, scores.stride()) != (self._outputs.shape, self._outputs.stride())
        ignore_index = options.get("ignore_index", _DEFAULT_IGNORE_INDEX)
        return _Use(scores if is_rearranged else self._outputs, targets, ignore_index)
