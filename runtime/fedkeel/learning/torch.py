"""A Learner for an ordinary torch module."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from fedkeel.api import Learner, Result, Task
from fedkeel.tensors.dtypes import BFLOAT16, Array, Model, dtype_named

__all__ = ["TorchLearner"]

_Batches = Iterable[tuple[torch.Tensor, torch.Tensor]]
_IGNORED_LABEL = -100
"""The default `ignore_index` of torch's losses."""


class TorchLearner(Learner):
    """Trains `module` on batches of (inputs, targets). The model is the module's `state_dict`.

    Reports `loss`, and `accuracy` when targets are class indices. A result's weight is the number
    of examples in one pass. torch is seeded with `task.seed` before each task.

    Args:
        module: Its weights at construction are the initial model. Batches move to its device.
        loss: Takes (outputs, targets) and returns the batch's mean loss.
        optimizer: Takes the parameters and returns an optimizer; called anew each round. The
            manifest's `learningRate`, if set, replaces the optimizer's own.
        train_data: Iterated once per epoch: a DataLoader or a list, not a generator.
        evaluate_data: Without it, the site does not evaluate.
        epochs: Passes over `train_data` in each round.
    """

    def __init__(
        self,
        module: torch.nn.Module,
        *,
        loss: Callable[[torch.Tensor, torch.Tensor], torch.Tensor],
        optimizer: Callable[[Iterator[torch.nn.Parameter]], torch.optim.Optimizer],
        train_data: _Batches,
        evaluate_data: _Batches | None = None,
        epochs: int = 1,
    ) -> None:
        if not callable(optimizer):
            raise TypeError("optimizer must make an optimizer, such as lambda p: torch.optim.SGD(p, lr=0.1)")
        if isinstance(train_data, Iterator) or isinstance(evaluate_data, Iterator):
            raise TypeError(
                "an iterator would be empty after one pass; give a DataLoader or a list of batches"
            )
        if epochs < 1:
            raise ValueError(f"epochs is {epochs}; give 1 or more")
        self.module = module
        self._loss = loss
        self._optimizer = optimizer
        self._train_data = train_data
        self._evaluate_data = evaluate_data
        self._epochs = epochs

    def initial_model(self) -> Mapping[str, Array]:
        return self._model()

    def buffers(self) -> Collection[str]:
        parameters = {name for name, _ in self.module.named_parameters(remove_duplicate=False)}
        return [name for name in self.module.state_dict() if name not in parameters]

    def train(self, model: Model, task: Task) -> Result:
        self._begin(model, task, training=True)
        optimizer = self._optimizer(self.module.parameters())
        if task.learning_rate is not None:
            for group in optimizer.param_groups:
                group["lr"] = task.learning_rate
        for _ in range(self._epochs):
            examples, metrics = self._pass(self._train_data, task, optimizer)
        return Result(model=self._model(), weight=examples, metrics=metrics)

    def evaluate(self, model: Model, task: Task) -> Result:
        if self._evaluate_data is None:
            return super().evaluate(model, task)
        self._begin(model, task, training=False)
        with torch.no_grad():
            examples, metrics = self._pass(self._evaluate_data, task, None)
        return Result(weight=examples, metrics=metrics)

    def _begin(self, model: Model, task: Task, *, training: bool) -> None:
        torch.manual_seed(task.seed)
        self.module.load_state_dict({name: _to_torch(array) for name, array in model.items()})
        self.module.train(training)

    def _model(self) -> Model:
        return {name: _to_numpy(tensor) for name, tensor in self.module.state_dict().items()}

    def _pass(
        self, batches: _Batches, task: Task, optimizer: torch.optim.Optimizer | None
    ) -> tuple[int, dict[str, float]]:
        device = next(iter(self.module.state_dict().values())).device
        sums: dict[str, float] = defaultdict(float)
        counts: dict[str, int] = defaultdict(int)
        for batch in batches:
            if task.aborted:
                break
            inputs, targets = (part.to(device) for part in _pair(batch))
            outputs = self.module(inputs)
            loss = self._loss(outputs, targets)
            if optimizer:
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
            sums["loss"] += loss.item() * len(targets)
            counts["loss"] += len(targets)
            if _holds_class_scores(outputs, targets):
                sums["accuracy"] += (outputs.argmax(1) == targets).sum().item()
                counts["accuracy"] += int((targets != _IGNORED_LABEL).sum())
        return counts["loss"], {name: sums[name] / count for name, count in counts.items() if count}


def _pair(batch: Any) -> tuple[torch.Tensor, torch.Tensor]:
    match batch:
        case (torch.Tensor() as inputs, torch.Tensor() as targets):
            return inputs, targets
    raise TypeError(f"a batch must be a pair of tensors, (inputs, targets), not this {type(batch).__name__}")


def _holds_class_scores(outputs: object, targets: torch.Tensor) -> bool:
    """Whether the shapes are those of cross_entropy: scores (N, C, ...) for indices (N, ...)."""
    return (
        isinstance(outputs, torch.Tensor)
        and not targets.is_floating_point()
        and outputs.ndim > 1
        and outputs.shape[1] > 1
        and outputs.shape[:1] + outputs.shape[2:] == targets.shape
    )


def _to_numpy(tensor: torch.Tensor) -> Array:
    tensor = tensor.detach().cpu()
    if tensor.dtype == torch.bfloat16:
        # torch cannot hand this type to numpy, so its bits go across as integers.
        return tensor.view(torch.int16).numpy().view(dtype_named(BFLOAT16))
    return tensor.numpy()


def _to_torch(array: Array) -> torch.Tensor:
    if array.dtype.name == BFLOAT16:
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)
