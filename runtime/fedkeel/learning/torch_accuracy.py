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
_SUM_TOLERANCE = 0.01
"""Wide enough for a softmax in bfloat16."""
_CLASS_LOSSES = ("cross_entropy", "nll_loss", "multi_margin_loss")
_OVER_CLASSES = (
    "softmax",
    "log_softmax",
    "logsumexp",
    "binary_cross_entropy_with_logits",
    "binary_cross_entropy",
)
"""What other losses, such as a focal one, do with scores of classes."""
_MIXING = ("matmul", "__matmul__", "__rmatmul__", "mm", "bmm", "addmm", "linear", "einsum", "cdist", "inner")
"""The columns of their results are no longer those of the outputs."""


class Ratio(NamedTuple):
    """A metric with its own denominator, in place of the batch's weight."""

    hits: float
    total: float

    def __float__(self) -> float:
        return self.hits / self.total if self.total else 0.0


def loss_and_accuracy(loss: Loss, outputs: Any, targets: Any) -> dict[str, Any]:
    are_tensors = isinstance(outputs, torch.Tensor) and isinstance(targets, torch.Tensor)
    if not are_tensors or targets.is_floating_point() or outputs.ndim < 2:
        return {"loss": loss(outputs, targets)}
    with _Watch(outputs) as watch:
        scores = {"loss": loss(outputs, targets)}
    ratio = accuracy(*watch.class_loss) if watch.class_loss else None
    if not have_class_shapes(outputs, targets):
        # Such a module, as a language model, is judged by its loss. Only a batch with no label is marked.
        return {**scores, "accuracy": ratio} if ratio and not ratio.total else scores
    if ratio is None and (watch.is_over_classes or _are_probabilities(outputs)):
        ratio = accuracy(outputs, targets)
    return scores if ratio is None else {**scores, "accuracy": ratio}


def _are_probabilities(outputs: torch.Tensor) -> bool:
    """Or their logarithms, as from a module that ends in a softmax."""
    values = outputs.detach().float()
    sums = values.sum(1) if (values >= 0).all() else values.exp().sum(1)
    return bool(((sums - 1).abs() < _SUM_TOLERANCE).all())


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
    ignore_index: int


class _Watch(TorchFunctionMode):
    """Follows the outputs through a loss, as long as a column stays a column."""

    def __init__(self, outputs: torch.Tensor) -> None:
        super().__init__()
        self._outputs = outputs
        self._followed = [outputs]
        self.class_loss: _Use | None = None
        """The first call of a loss on class indices."""
        self.is_over_classes = False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        source = next((a for a in args if any(a is tensor for tensor in self._followed)), None)
        if source is None:
            return result
        name = getattr(func, "__name__", "")
        if name in _CLASS_LOSSES and have_class_shapes(source, args[1]):
            self.class_loss = self.class_loss or self._use_in_a_loss(source, args[1], kwargs or {})
        elif name in (*_CLASS_LOSSES, *_OVER_CLASSES) and self._outputs.shape[1] in source.shape[1:]:
            self.is_over_classes = True
        for made in result if isinstance(result, list | tuple) else [result]:
            # A new dimension is how a loss pairs examples with one another.
            if isinstance(made, torch.Tensor) and name not in _MIXING and 1 < made.ndim <= source.ndim:
                self._followed.append(made)
        return result

    def _use_in_a_loss(self, scores: torch.Tensor, targets: torch.Tensor, options: dict[str, Any]) -> _Use:
        # A loss may shift the scores, which prediction does not. If it reshapes or masks them, its own count.
        is_rearranged = (scores.shape, scores.stride()) != (self._outputs.shape, self._outputs.stride())
        ignore_index = options.get("ignore_index", _DEFAULT_IGNORE_INDEX)
        return _Use(scores if is_rearranged else self._outputs, targets, ignore_index)
