"""A Learner for an ordinary torch module."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, SupportsFloat

import numpy as np
import torch

from fedkeel.api import Learner, Result, Task
from fedkeel.learning import torch_batches
from fedkeel.learning.torch_batches import Loss, Ratio
from fedkeel.learning.torch_state import load_slots, probe_slots, read_slots, to_numpy, to_torch
from fedkeel.learning.trainer import Event, Input, Output, Trainer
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
    """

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
        self._loss, self._optimizer, self._weight = loss, optimizer, weight
        self._train_data, self._evaluate_data = train_data, evaluate_data
        self._epochs, self._steps, self._proximal_mu = epochs, steps, proximal_mu
        self._trainable: set[str] | None = None
        self._first_buffers: Model = {}
        if share == "trainable":
            self._trainable = {
                n for n, p in module.named_parameters(remove_duplicate=False) if p.requires_grad
            }
            self._first_buffers = {name: to_numpy(t).copy() for name, t in self._buffers().items()}

    def training_step(self, batch: Any) -> _Scores:
        """Return the batch's mean loss, or a dict of `loss` and other means. The batch is on the device."""
        return torch_batches.score(self.module, self._loss, batch)

    def evaluation_step(self, batch: Any) -> _Scores:
        """The same for evaluation, which runs without gradients."""
        return self.training_step(batch)

    def initial_model(self) -> Mapping[str, Array]:
        return self._model()

    def initial_optimizer_state(self) -> Mapping[str, Array]:
        return probe_slots(self._optimizer(self.module.parameters()), self.module)

    def buffers(self) -> Collection[str]:
        return list(self._buffers()) if self._trainable is None else []

    def train(self, model: Model, task: Task) -> Result:
        self._begin(model, task, training=True)
        optimizer = self._optimizer(self.module.parameters())
        if task.optimizer_state:
            load_slots(optimizer, self.module, task.optimizer_state)
        if task.learning_rate is not None:
            for group in optimizer.param_groups:
                group["lr"] = task.learning_rate
        loop = _Loop(self, optimizer)
        loop.run(task)
        # Buffers that are not shared and have moved, such as BatchNorm's, are this site's state.
        own = self._own_buffers()
        has_moved = any(not np.array_equal(own[name], first) for name, first in self._first_buffers.items())
        return Result(
            model=self._model(),
            weight=loop.tally.weight if self._weight is None or callable(self._weight) else self._weight,
            metrics=loop.tally.means(),
            state={**task.state, _OWN_BUFFERS: own} if has_moved or _OWN_BUFFERS in task.state else None,
            optimizer_state=None if task.optimizer_state is None else read_slots(optimizer, self.module),
        )

    def evaluate(self, model: Model, task: Task) -> Result:
        if self._evaluate_data is None:
            return super().evaluate(model, task)
        self._begin(model, task, training=False)
        tally, device = _Tally(), self._device()
        with torch.no_grad():
            for batch in self._evaluate_data:
                if task.aborted:
                    break
                batch = torch_batches.moved(batch, device)
                tally.add(_as_mapping(self.evaluation_step(batch)), self._weigh(batch))
        return Result(weight=tally.weight, metrics=tally.means())

    def _begin(self, model: Model, task: Task, *, training: bool) -> None:
        torch.manual_seed(task.seed)
        self._load(model | self._first_buffers | task.state.get(_OWN_BUFFERS, {}))
        self.module.train(training)

    def _load(self, model: Model) -> None:
        tensors = {name: to_torch(array) for name, array in model.items()}
        missing, unknown = self.module.load_state_dict(tensors, strict=self._trainable is None)
        if odd := [*unknown, *(name for name in missing if name in (self._trainable or ()))]:
            raise TensorError(
                f"tensor {odd[0]!r} is trainable at some sites only; build one module everywhere"
            )

    def _model(self) -> Model:
        shared = self._trainable
        return {n: to_numpy(t) for n, t in self.module.state_dict().items() if shared is None or n in shared}

    def _buffers(self) -> dict[str, torch.Tensor]:
        parameters = {name for name, _ in self.module.named_parameters(remove_duplicate=False)}
        return {name: tensor for name, tensor in self.module.state_dict().items() if name not in parameters}

    def _own_buffers(self) -> Model:
        return {name: to_numpy(t) for name, t in self._buffers().items()} if self._first_buffers else {}

    def _weigh(self, batch: Any) -> float:
        return float(self._weight(batch)) if callable(self._weight) else torch_batches.examples(batch)

    def _device(self) -> torch.device:
        device: torch.device = next(iter(self.module.state_dict().values())).device
        return device


@dataclass
class _Tally:
    weight: float = 0
    sums: dict[str, list[float]] = field(default_factory=dict)

    def add(self, scores: Mapping[str, Any], weight: float) -> None:
        self.weight += weight
        for name, value in scores.items() if weight else ():
            number = value.item() if isinstance(value, torch.Tensor) else value
            hits, total = number if isinstance(number, Ratio) else (float(number) * weight, weight)
            before = self.sums.get(name, [0, 0])
            self.sums[name] = [before[0] + hits, before[1] + total]

    def means(self) -> dict[str, float]:
        return {name: hits / total for name, (hits, total) in self.sums.items() if total}


class _Loop(Trainer):
    """One round's training. The weights and the optimizer's state stay in torch's own objects."""

    def __init__(self, learner: TorchLearner, optimizer: torch.optim.Optimizer) -> None:
        self._learner, self._optimizer, self._device = learner, optimizer, learner._device()
        self.tally = _Tally()
        data, mu = learner._train_data, learner._proximal_mu
        self._anchors = [
            (p, p.detach().clone()) for p in learner.module.parameters() if mu and p.requires_grad
        ]
        owners = (
            data,
            getattr(data, "sampler", None),
            getattr(getattr(data, "batch_sampler", None), "sampler", None),
        )
        super().__init__(
            self._descend,
            inputs=[Input("data")],
            outputs=[Output("loss")],
            data=data,
            epochs=learner._epochs,
            steps=learner._steps,
            generators=[g for o in owners if isinstance(g := getattr(o, "generator", None), torch.Generator)],
        )
        if not learner._steps:
            self.on("epochStart", self._count_afresh)

    def snapshot(self) -> tuple[Model, dict[str, Any]]:
        slots = read_slots(self._optimizer, self._learner.module)
        state = {"optimizer": slots, "buffers": self._learner._own_buffers(), "tally": vars(self.tally)}
        return self._learner._model(), state

    def restore(self, model: Model, state: dict[str, Any]) -> None:
        self._learner._load(model | state["buffers"])
        load_slots(self._optimizer, self._learner.module, state["optimizer"])
        self.tally = _Tally(**state["tally"])

    def _count_afresh(self, event: Event) -> None:
        if event.batch == 0:
            self.tally = _Tally()

    def _descend(self, batch: Any) -> torch.Tensor:
        learner = self._learner
        batch = torch_batches.moved(batch, self._device)
        scores = _as_mapping(learner.training_step(batch))
        if not isinstance(loss := scores.get("loss"), torch.Tensor):
            raise TypeError("training_step returned no loss; return a tensor, or a dict with one as 'loss'")
        self._optimizer.zero_grad()
        loss.backward()
        for parameter, anchor in self._anchors:
            pull = learner._proximal_mu * (parameter.detach() - anchor)
            parameter.grad = pull if parameter.grad is None else pull + parameter.grad
        self._optimizer.step()
        self.tally.add(scores, learner._weigh(batch))
        return loss.detach()


def _as_mapping(scores: _Scores) -> Mapping[str, Any]:
    return scores if isinstance(scores, Mapping) else {"loss": scores}


def _placed(module: torch.nn.Module, device: torch.device | str | None) -> torch.nn.Module:
    is_on_cpu = all(tensor.device.type == "cpu" for tensor in module.parameters())
    device = device or ("cuda" if is_on_cpu and torch.cuda.is_available() else None)
    return module.to(device) if device else module
