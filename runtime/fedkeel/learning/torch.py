"""A Learner for an ordinary torch module."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, Literal, SupportsFloat

import numpy as np
import torch

from fedkeel.api import Learner, Result, Task
from fedkeel.learning import torch_batches
from fedkeel.learning.torch_batches import Loss
from fedkeel.learning.torch_loop import Loop, Step, Tally
from fedkeel.learning.torch_state import load_slots, probe_slots, read_slots, to_numpy, to_torch
from fedkeel.tensors.dtypes import Array, Model, TensorError

__all__ = ["TorchLearner"]

_Scores = torch.Tensor | Mapping[str, Any]
_OWN_BUFFERS = "unshared buffers"


class TorchLearner(Learner):
    """Trains `module` with a Trainer, so a stopped site goes on in mid-round. The model is its `state_dict`.

    Reports `loss`, and `accuracy` when targets are class indices. torch is seeded with `task.seed` before
    each task.

    Args:
        module: Its weights at construction are the initial model.
        loss: Takes (outputs, targets) and returns the batch's mean loss. Without it, the module is given
            the whole batch and returns the loss, as Hugging Face's do.
        optimizer: Takes the parameters and returns an optimizer; called anew each round. The
            manifest's `learningRate`, if set, replaces the optimizer's own.
        train_data: A DataLoader or a list of batches: tuples that end in the targets, or dicts.
        evaluate_data: Without it, the site does not evaluate.
        epochs: Passes over `train_data` in each round. Default: 1.
        steps: Batches in each round, instead of `epochs`.
        weight: A function that gives a batch's weight, such as its tokens; by default its examples. Or a
            number, which is then the weight of every update.
        proximal_mu: FedProx: adds mu/2 times the squared distance from the received model to the loss.
        share: With "trainable", the model is only the parameters that require gradients.
        device: Default: where the module is, or a CUDA device if it is on the CPU and there is one.
        resume: False makes a stopped site start its round again, for training that keeps state of its own.
    """

    module: torch.nn.Module

    def __init__(
        self,
        module: torch.nn.Module,
        *,
        loss: Loss | None = None,
        optimizer: Callable[[Iterator[torch.nn.Parameter]], torch.optim.Optimizer],
        train_data: Iterable[Any],
        evaluate_data: Iterable[Any] | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        weight: Callable[[Any], SupportsFloat] | float | None = None,
        proximal_mu: float = 0,
        share: Literal["all", "trainable"] = "all",
        device: torch.device | str | None = None,
        resume: bool = True,
    ) -> None:
        if not callable(optimizer):
            raise TypeError("optimizer must make an optimizer, such as lambda p: torch.optim.SGD(p, lr=0.1)")
        if isinstance(train_data, Iterator) or isinstance(evaluate_data, Iterator):
            raise TypeError(
                "an iterator would be empty after one pass; give a DataLoader or a list of batches"
            )
        for name, count in (("epochs", epochs), ("steps", steps)):
            if count is not None and count < 1:
                raise ValueError(f"{name} is {count}; give 1 or more")
        if epochs and steps:
            raise ValueError("give epochs or steps, not both")
        if not proximal_mu >= 0:
            raise ValueError(f"proximal_mu is {proximal_mu}; give 0 or more")
        if share not in ("all", "trainable"):
            raise ValueError(f"share is {share!r}; give 'all' or 'trainable'")
        self.module = _placed(module, device)
        if isinstance(loss, torch.nn.Module) and (first := next(module.parameters(), None)) is not None:
            loss.to(first.device)
        # The double underscores keep these clear of a subclass's own attributes.
        self.__loss, self.__optimizer, self.__weight = loss, optimizer, weight
        self.__train_data, self.__evaluate_data = train_data, evaluate_data
        self.__epochs, self.__steps, self.__proximal_mu, self.__resume = epochs, steps, proximal_mu, resume
        self.__trainable: set[str] | None = None
        self.__first_buffers: Model = {}
        if share == "trainable":
            self.__trainable = {
                n for n, p in module.named_parameters(remove_duplicate=False) if p.requires_grad
            }
            self.__first_buffers = {name: to_numpy(t).copy() for name, t in _buffers(module).items()}

    def training_step(self, batch: Any) -> _Scores:
        """Return the batch's mean loss, or a dict of `loss` and other means. The batch is on the device."""
        return torch_batches.score(self.module, self.__loss, batch)

    def evaluation_step(self, batch: Any) -> _Scores:
        """The same for evaluation, which runs without gradients."""
        return self.training_step(batch)

    def initial_model(self) -> Mapping[str, Array]:
        return self.__model()

    def initial_optimizer_state(self) -> Mapping[str, Array]:
        return probe_slots(self.__optimizer(self.module.parameters()), self.module)

    def buffers(self) -> Collection[str]:
        return list(_buffers(self.module)) if self.__trainable is None else []

    def train(self, model: Model, task: Task) -> Result:
        self.__begin(model, task, training=True)
        optimizer = self.__optimizer(self.module.parameters())
        if task.optimizer_state:
            load_slots(optimizer, self.module, task.optimizer_state)
        if task.learning_rate is not None:
            for group in optimizer.param_groups:
                group["lr"] = task.learning_rate
        loop = Loop(
            self.module,
            optimizer,
            self.__on_device(self.training_step),
            self.__train_data,
            epochs=self.__epochs,
            steps=self.__steps,
            proximal_mu=self.__proximal_mu,
            shares_frozen=self.__trainable is None,
        )
        loop.run(task if self.__resume else replace(task, _checkpoints=None))
        return Result(
            model=self.__model(),
            weight=loop.tally.weight if self.__weight is None or callable(self.__weight) else self.__weight,
            metrics=loop.tally.means(),
            state=self.__state(task),
            optimizer_state=None if task.optimizer_state is None else read_slots(optimizer, self.module),
        )

    def evaluate(self, model: Model, task: Task) -> Result:
        if self.__evaluate_data is None:
            return super().evaluate(model, task)
        self.__begin(model, task, training=False)
        tally, step = Tally(), self.__on_device(self.evaluation_step)
        with torch.no_grad():
            for batch in self.__evaluate_data:
                if task.aborted:
                    break
                tally.add(*step(batch))
        return Result(weight=tally.weight, metrics=tally.means())

    def __begin(self, model: Model, task: Task, *, training: bool) -> None:
        torch.manual_seed(task.seed)
        arrays = {**model, **self.__first_buffers, **task.state.get(_OWN_BUFFERS, {})}
        tensors = {name: to_torch(array) for name, array in arrays.items()}
        if self.__trainable is not None and (odd := model.keys() ^ self.__trainable):
            raise TensorError(
                f"tensor {min(odd)!r} is trainable at some sites only; build one module everywhere"
            )
        self.module.load_state_dict(tensors, strict=self.__trainable is None)
        self.module.train(training)

    def __model(self) -> Model:
        shared = self.__trainable
        return {n: to_numpy(t) for n, t in self.module.state_dict().items() if shared is None or n in shared}

    def __state(self, task: Task) -> dict[str, Any] | None:
        """Buffers that are not shared and have moved, such as BatchNorm's, are this site's state."""
        if not self.__first_buffers:
            return None
        own = {name: to_numpy(tensor) for name, tensor in _buffers(self.module).items()}
        has_moved = any(not np.array_equal(own[name], first) for name, first in self.__first_buffers.items())
        return {**task.state, _OWN_BUFFERS: own} if has_moved or _OWN_BUFFERS in task.state else None

    def __on_device(self, step: Callable[[Any], _Scores]) -> Step:
        device = next(iter(self.module.state_dict().values())).device
        weigh = self.__weight if callable(self.__weight) else torch_batches.examples

        def scored(batch: Any) -> tuple[Mapping[str, Any], float]:
            batch = torch_batches.moved(batch, device)
            scores = step(batch)
            return scores if isinstance(scores, Mapping) else {"loss": scores}, float(weigh(batch))

        return scored


def _buffers(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    parameters = {name for name, _ in module.named_parameters(remove_duplicate=False)}
    return {name: tensor for name, tensor in module.state_dict().items() if name not in parameters}


def _placed(module: torch.nn.Module, device: torch.device | str | None) -> torch.nn.Module:
    is_on_cpu = all(tensor.device.type == "cpu" for tensor in module.parameters())
    device = device or ("cuda" if is_on_cpu and torch.cuda.is_available() else None)
    return module.to(device) if device else module
