"""Computes accuracy, but only if the loss treats the module's outputs as scores of classes.

Shapes alone cannot show that, because embeddings and their labels have the same shapes as scores and theirs.
A loss may be any function, so the torch functions that it calls are traced. Tracing also finds the
`ignore_index` that the loss uses.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.overrides import TorchFunctionMode

Loss = Callable[[Any, Any], torch.Tensor]

_DEFAULT_IGNORE_INDEX = -100
_SUM_TOLERANCE = 0.01
"""How far from 1 probabilities may add up. It is wide enough for a softmax in bfloat16."""
_CLASS_LOSSES = ("cross_entropy", "nll_loss", "multi_margin_loss")
_CLASS_OPERATIONS = (
    "softmax",
    "log_softmax",
    "logsumexp",
    "binary_cross_entropy_with_logits",
    "binary_cross_entropy",
)
"""The functions that other losses, such as a focal loss, apply to scores of classes."""
_COLUMN_MIXING_OPERATIONS = (
    "matmul",
    "__matmul__",
    "__rmatmul__",
    "mm",
    "bmm",
    "addmm",
    "linear",
    "einsum",
    "cdist",
    "inner",
)
"""Tracing stops at these functions, because a column of their result is no longer one class's score."""


class Ratio(NamedTuple):
    """A metric that is averaged over its own denominator, instead of over the batch's weight."""

    hits: float
    total: float

    def __float__(self) -> float:
        return self.hits / self.total if self.total else 0.0


def loss_and_accuracy(loss: Loss, outputs: Any, targets: Any) -> dict[str, Any]:
    """Call the loss. Return it as `loss`, together with `accuracy` if the outputs are scores of classes."""
    are_tensors = isinstance(outputs, torch.Tensor) and isinstance(targets, torch.Tensor)
    if not are_tensors or targets.is_floating_point() or outputs.ndim < 2:
        return {"loss": loss(outputs, targets)}
    ignore_index = _ignore_index_of_cross_entropy(loss)
    if ignore_index is not None and have_class_shapes(outputs, targets):
        return {"loss": loss(outputs, targets), "accuracy": accuracy(outputs, targets, ignore_index)}
    with _LossTracer(outputs) as tracer:
        scores: dict[str, Any] = {"loss": loss(outputs, targets)}
    ratio = _traced_accuracy(tracer, outputs, targets)
    if ratio is not None:
        scores["accuracy"] = ratio
    return scores


def _ignore_index_of_cross_entropy(loss: Loss) -> int | None:
    """Return None unless the loss is torch's own cross-entropy, which is known without being traced."""
    if loss is torch.nn.functional.cross_entropy:
        return _DEFAULT_IGNORE_INDEX
    if type(loss) is torch.nn.CrossEntropyLoss and not loss._forward_pre_hooks:
        return loss.ignore_index
    return None


def _traced_accuracy(tracer: "_LossTracer", outputs: torch.Tensor, targets: torch.Tensor) -> Ratio | None:
    if tracer.class_loss:
        ratio = accuracy(*tracer.class_loss)
        # A module whose outputs have other shapes, such as a language model, reports only its loss. An empty
        # ratio is still returned for it, because that tells the Tally to skip a batch that has no label.
        if have_class_shapes(outputs, targets) or not ratio.total:
            return ratio
        return None
    if have_class_shapes(outputs, targets) and (tracer.saw_class_operation or _are_probabilities(outputs)):
        return accuracy(outputs, targets)
    return None


def _are_probabilities(outputs: torch.Tensor) -> bool:
    """Return whether the outputs are probabilities or their logarithms, as after a final softmax."""
    values = outputs.detach().float()
    sums = values.sum(1) if (values >= 0).all() else values.exp().sum(1)
    return bool(((sums - 1).abs() < _SUM_TOLERANCE).all())


def have_class_shapes(scores: object, targets: object) -> bool:
    """Return whether the shapes are those of cross_entropy: scores (N, C, ...) for indices (N, ...)."""
    return (
        isinstance(scores, torch.Tensor)
        and isinstance(targets, torch.Tensor)
        and not targets.is_floating_point()
        and scores.ndim > 1
        and scores.shape[1] > 1
        and scores.shape[:1] + scores.shape[2:] == targets.shape
    )


def accuracy(scores: torch.Tensor, targets: torch.Tensor, ignore_index: int = _DEFAULT_IGNORE_INDEX) -> Ratio:
    """Count the right predictions among the labelled targets.

    A target is unlabelled if it is `ignore_index`, or is no class at all, such as 255 among 21 classes.
    """
    predicted: Any = scores.argmax(1)
    labels: Any = targets.long()
    # numpy does the rest several times faster than torch, for a batch of the usual size.
    if type(predicted) is type(labels) is torch.Tensor and predicted.is_cpu and labels.is_cpu:
        predicted = predicted.numpy()
        labels = labels.numpy()
    is_labelled = (labels != ignore_index) & (labels >= 0) & (labels < scores.shape[1])
    is_right = (predicted == labels) & is_labelled
    return Ratio(int(is_right.sum()), int(is_labelled.sum()))


class _ClassLossCall(NamedTuple):
    """The arguments for `accuracy`, taken from a call of a loss such as cross_entropy."""

    scores: torch.Tensor
    targets: torch.Tensor
    ignore_index: int


class _LossTracer(TorchFunctionMode):
    """Traces the module's outputs through the torch calls of a loss, while each column is still one class."""

    def __init__(self, outputs: torch.Tensor) -> None:
        super().__init__()
        self._outputs = outputs
        self._traced = [outputs]
        self.class_loss: _ClassLossCall | None = None
        """The first call of a loss that takes class indices."""
        self.saw_class_operation = False

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        result = func(*args, **(kwargs or {}))
        source = self._first_traced(args)
        if source is None:
            return result
        name = getattr(func, "__name__", "")
        if name in _CLASS_LOSSES and have_class_shapes(source, args[1]):
            if self.class_loss is None:
                self.class_loss = self._class_loss_call(source, args[1], kwargs or {})
        elif name in (*_CLASS_LOSSES, *_CLASS_OPERATIONS) and self._outputs.shape[1] in source.shape[1:]:
            self.saw_class_operation = True
        if name not in _COLUMN_MIXING_OPERATIONS:
            self._trace(result, source)
        return result

    def _first_traced(self, args: Sequence[Any]) -> torch.Tensor | None:
        for argument in args:
            if isinstance(argument, torch.Tensor) and any(argument is tensor for tensor in self._traced):
                return argument
        return None

    def _trace(self, result: Any, source: torch.Tensor) -> None:
        """Go on tracing the tensors that a call has made from `source`."""
        parts = result if isinstance(result, list | tuple) else [result]
        for part in parts:
            # A tensor that has gained a dimension is left out: that is how a loss pairs examples.
            if isinstance(part, torch.Tensor) and 1 < part.ndim <= source.ndim:
                self._traced.append(part)

    def _class_loss_call(
        self, scores: torch.Tensor, targets: torch.Tensor, options: dict[str, Any]
    ) -> _ClassLossCall:
        # A loss may shift the scores, but a prediction is made without the shift, so the module's outputs are
        # used. If the loss has reshaped or masked them, only its own scores line up with the targets.
        is_rearranged = (scores.shape, scores.stride()) != (self._outputs.shape, self._outputs.stride())
        ignore_index = options.get("ignore_index", _DEFAULT_IGNORE_INDEX)
        return _ClassLossCall(scores if is_rearranged else self._outputs, targets, ignore_index)
