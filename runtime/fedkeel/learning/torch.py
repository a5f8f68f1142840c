"""A Learner for an ordinary torch module."""

import contextlib
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, SupportsFloat

import numpy as np
import torch

from fedkeel import notices
from fedkeel.api import Learner, Result, Task, _Allowance
from fedkeel.learning import torch_batches, torch_fitness, torch_seeds
from fedkeel.learning.torch_accuracy import Loss
from fedkeel.learning.torch_descent import Descent, Scored, loss_in, scalers_near
from fedkeel.learning.torch_entries import Entries
from fedkeel.learning.torch_loop import Loop, Step, Tally
from fedkeel.learning.torch_shapes import settle_shapes
from fedkeel.learning.torch_state import (
    FreshStates,
    Optimizers,
    load_slots,
    probe_slots,
    read_slots,
    renamed_slots,
)
from fedkeel.privacy.dp_sgd import UnfitLearner
from fedkeel.tensors.dtypes import Array, Model

__all__ = ["TorchLearner"]

_Scores = torch.Tensor | Mapping[str, Any]
_SCALER_KEY = "gradient scaler"
"""The key under which the site's state holds the GradScaler's state."""
_DEVICE_FILES = Path("/dev")


class TorchLearner(Learner):
    """Trains `module` with a Trainer, so a stopped site goes on in mid-round. The model is its `state_dict`.

    Reports `loss`, and `accuracy` if the loss treats the outputs as scores of classes. torch and the loader's
    generators are seeded from `task.seed` before each task. With an optimizer or a loader of Opacus, training
    draws from the system's entropy instead, because the coordinator knows that seed. Under
    `privacy.mode: Record`, it trains by DP-SGD, and takes a plain module, optimizer and DataLoader.

    Args:
        module: Its weights at construction are the initial model.
        loss: Takes (outputs, targets) and returns the batch's mean loss. Without it, the module is given
            the whole batch and returns the loss, as Hugging Face's do.
        optimizer: Takes the parameters and returns an optimizer, or a list of them; called anew each round.
            The manifest's `learningRate`, if set, replaces the optimizer's own.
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
        autocast: The type for mixed precision, such as torch.float16.
        scaler: A GradScaler. Its scale goes on from round to round, as the site's state.
        plain_names: Leave the prefixes of torch.compile, DataParallel and Opacus out of the tensors' names.
    """

    module: torch.nn.Module

    def __init__(
        self,
        module: torch.nn.Module,
        *,
        loss: Loss | None = None,
        optimizer: Callable[[Iterator[torch.nn.Parameter]], torch.optim.Optimizer | Optimizers],
        train_data: Iterable[Any],
        evaluate_data: Iterable[Any] | None = None,
        epochs: int | None = None,
        steps: int | None = None,
        weight: Callable[[Any], SupportsFloat] | float | None = None,
        proximal_mu: float = 0,
        share: Literal["all", "trainable"] = "all",
        device: torch.device | str | None = None,
        resume: bool = True,
        autocast: torch.dtype | None = None,
        scaler: Any = None,
        plain_names: bool = False,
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
        if not isinstance(autocast, torch.dtype | None):
            raise TypeError(f"autocast is {autocast!r}; give torch.float16 or torch.bfloat16")
        self.module = _placed(module, device)
        if isinstance(loss, torch.nn.Module):
            first_parameter = next(module.parameters(), None)
            if first_parameter is not None:
                loss.to(first_parameter.device)
        # The double underscores keep these clear of a subclass's own attributes.
        self.__loss = loss
        self.__optimizer = optimizer
        self.__weight = weight
        self.__train_data = train_data
        self.__evaluate_data = evaluate_data
        self.__epochs = epochs
        self.__steps = steps
        self.__proximal_mu = proximal_mu
        self.__resume = resume
        self.__trainable: set[str] | None = None
        self.__autocast = autocast
        self.__scaler = scaler
        self.__initial_scaler_state = scaler.state_dict() if scaler else None
        self.__plain_names = plain_names
        self.__wants_accuracy = True
        self.__fresh_states = FreshStates()
        self.__known_entries: Entries | None = None
        if share == "trainable":
            parameters = module.named_parameters(remove_duplicate=False)
            self.__trainable = {name for name, parameter in parameters if parameter.requires_grad}

    def training_step(self, batch: Any) -> _Scores:
        """Return the batch's mean loss, or a dict of `loss` and other means. The batch is on the device."""
        return torch_batches.score(self.module, self.__loss, batch, with_accuracy=self.__wants_accuracy)

    def evaluation_step(self, batch: Any) -> _Scores:
        """Score a batch for evaluation, as `training_step` does for training. It runs without gradients.

        The dict may hold pooled metrics from `fedkeel.metrics`, which are merged over the batches.
        """
        return self.training_step(batch)

    def initial_model(self) -> Mapping[str, Array]:
        return self.__entries().model()

    def initial_optimizer_state(self) -> Mapping[str, Array]:
        names = self.__entries().names
        return renamed_slots(probe_slots(self.__optimizers(), self.module), names)

    def buffers(self) -> Collection[str]:
        return self.__entries().buffers

    def train(self, model: Model, task: Task) -> Result:
        entries = self.__begin_task(model, task, self.__train_data, training=True)
        entries.give_notices()
        descent = self.__descent(task)
        if task._allowance:
            return self.__train_by_dp_sgd(model, task, task._allowance, descent)
        torch_seeds.keep_dp_sgd_secret(self.module, self.__train_data)
        loop = Loop(
            entries,
            descent,
            self.__wrap_step(self.training_step),
            self.__train_data,
            epochs=self.__epochs,
            steps=self.__steps,
            shares_frozen=self.__trainable is None,
        )
        loop.run(task if self.__resume else replace(task, _checkpoints=None))
        trained = entries.model()
        if descent.is_left_to_the_user:
            weight_names = trained.keys() - entries.buffers
            if all(np.array_equal(trained[name], model[name]) for name in weight_names):
                notices.give(
                    "training_step runs backward itself, so it has to step too; a round changed no weight"
                )
        weight = self.__weight
        if weight is None or callable(weight):
            weight = loop.tally.weight
        return Result(
            model=trained,
            weight=weight,
            metrics=loop.tally.metrics(),
            state=self.__state(task),
            optimizer_state=self.__slots(task, descent),
        )

    def evaluate(self, model: Model, task: Task) -> Result:
        if self.__evaluate_data is None:
            return super().evaluate(model, task)
        if task._allowance and torch_fitness.would_disclose(
            self.__evaluate_data, self.__train_data, task._allowance.privacy
        ):
            return super().evaluate(model, task)
        self.__begin_task(model, task, self.__evaluate_data, training=False)
        tally = Tally()
        step = self.__wrap_step(self.evaluation_step)
        with torch.no_grad():
            for batch in self.__evaluate_data:
                if task.aborted:
                    break
                tally.add(*step(batch))
        return Result(weight=tally.weight, metrics=tally.metrics())

    def _never_evaluates(self) -> bool:
        is_overridden = getattr(self.evaluate, "__func__", None) is not TorchLearner.evaluate
        return not is_overridden and self.__evaluate_data is None

    def _tidy_up(self) -> None:
        # Gradients take as much memory as the weights, and a process may host thousands of modules.
        if self.__has_standard_step() and self.__known_entries:
            for parameter in self.module.parameters():
                parameter.grad = None

    def __train_by_dp_sgd(self, model: Model, task: Task, allowance: _Allowance, descent: Descent) -> Result:
        # This module imports Opacus, which is an extra.
        from fedkeel.learning.torch_dp_sgd import DpSgd

        torch_fitness.require_fit(self.module, descent)
        loader = torch_fitness.plain_loader(self.__train_data)
        loop = DpSgd(self.module, loader, allowance.privacy, descent, self.__loss_alone)
        steps = self.__steps or (self.__epochs or 1) * loop.steps_per_epoch
        allowance.begin(model, loop.sample_rate, steps)
        tally = loop.run(steps, task, self.__wrap_step(self.training_step))
        if task.aborted:
            return Result()
        if self.__state(task) is not None:
            raise UnfitLearner("training changes the module's extra state, with no noise; keep that constant")
        trained = self.__entries().model()
        allowance.charge(trained)
        weight = self.__weight
        if weight is None or callable(weight):
            weight = loop.record_count
        slots = self.__slots(task, descent)
        return Result(model=trained, weight=weight, metrics=tally.metrics(), optimizer_state=slots)

    def __loss_alone(self, batch: Any) -> torch.Tensor:
        """Return a batch's loss. The accuracy is left out, because vmap cannot trace numpy."""
        self.__wants_accuracy = False
        try:
            with self.__precision(next(self.module.parameters()).device):
                scores = self.training_step(batch)
        finally:
            self.__wants_accuracy = True
        return loss_in(scores if isinstance(scores, Mapping) else {"loss": scores})

    def __slots(self, task: Task, descent: Descent) -> Model | None:
        if task.optimizer_state is None:
            return None
        return renamed_slots(read_slots(descent.optimizers, self.module), self.__entries().names)

    def __entries(self) -> Entries:
        """Return the module's entries, which are sorted out on first use.

        `__init__` is too early, because a batch may have to pass through a subclass's `training_step`.
        """
        if self.__known_entries is None or self.__known_entries.module is not self.module:
            settle_shapes(self.module, self.__run_a_batch)
            self.__known_entries = Entries(self.module, self.__trainable, plain_names=self.__plain_names)
        return self.__known_entries

    def __run_a_batch(self) -> None:
        """Run the first training batch or, if there is none, the first evaluation batch."""
        for data, step in (
            (self.__train_data, self.training_step),
            (self.__evaluate_data, self.evaluation_step),
        ):
            if data is None:
                continue
            for batch in data:
                self.__wrap_step(step)(batch)
                return

    def __begin_task(self, model: Model, task: Task, data: Iterable[Any], *, training: bool) -> Entries:
        entries = self.__entries()
        torch_seeds.follow_seed(task.seed, data)
        entries.load(model, task.state)
        self.module.train(training)
        return entries

    def __optimizers(self) -> Optimizers:
        made = self.__optimizer(self.module.parameters())
        optimizers: Any = made if isinstance(made, list | tuple) else [made]
        for optimizer in optimizers:
            if not hasattr(optimizer, "param_groups"):
                raise TypeError(
                    f"optimizer made a {type(optimizer).__name__}; return only optimizers from it"
                )
        self.__fresh_states.reset(optimizers)
        return list(optimizers)

    def __descent(self, task: Task) -> Descent:
        optimizers = self.__optimizers()
        if task.optimizer_state:
            entries = {name: entry for entry, name in self.__entries().names.items()}
            load_slots(optimizers, self.module, renamed_slots(task.optimizer_state, entries))
        if task.learning_rate is not None:
            for optimizer in optimizers:
                for group in optimizer.param_groups:
                    group["lr"] = task.learning_rate
        if self.__initial_scaler_state:
            self.__scaler.load_state_dict(task.state.get(_SCALER_KEY, self.__initial_scaler_state))
        return Descent(
            self.module,
            optimizers,
            proximal_mu=self.__proximal_mu,
            scaler=self.__scaler,
            own_scalers=scalers_near(self, (self.training_step, self.__loss)),
            may_train_by_itself=not self.__has_standard_step(),
        )

    def __has_standard_step(self) -> bool:
        """Whether a training step only runs the module, and then one of torch's own losses."""
        is_overridden = getattr(self.training_step, "__func__", None) is not TorchLearner.training_step
        return not is_overridden and getattr(self.__loss, "__module__", "").startswith("torch.nn.")

    def __state(self, task: Task) -> dict[str, Any] | None:
        """Return the site's state after training, or None if TorchLearner has nothing to keep in it."""
        own = self.__entries().site_state(task.state)
        if self.__initial_scaler_state:
            own[_SCALER_KEY] = self.__scaler.state_dict()
        if not own:
            return None
        return {**task.state, **own}

    def __wrap_step(self, step: Callable[[Any], _Scores]) -> Step:
        """Return a function that moves a batch to the device, runs `step` under autocast, and weighs it."""
        device = next(itertools.chain(self.module.parameters(), self.module.buffers())).device
        weigh = self.__weight if callable(self.__weight) else torch_batches.examples

        def scored(batch: Any) -> Scored:
            batch = torch_batches.moved(batch, device)
            with self.__precision(device):
                scores = step(batch)
            if not isinstance(scores, Mapping):
                scores = {"loss": scores}
            return scores, float(weigh(batch))

        return scored

    def __precision(self, device: torch.device) -> contextlib.AbstractContextManager[object]:
        if self.__autocast:
            return torch.autocast(device.type, self.__autocast)
        return contextlib.nullcontext()


def _placed(module: torch.nn.Module, device: torch.device | str | None) -> torch.nn.Module:
    """Move the module to `device`. Without one, move it from the CPU to a CUDA device if there is one."""
    is_on_cpu = all(tensor.device.type == "cpu" for tensor in module.parameters())
    if device:
        return module.to(device)
    if not is_on_cpu:
        return module
    if torch.cuda.is_available():
        return module.to("cuda")
    if any(_DEVICE_FILES.glob("nvidia[0-9]*")):
        notices.give(
            "The site has an NVIDIA GPU that torch cannot use, so it trains on the CPU. Install a CUDA build "
            'of torch and put the driver on LD_LIBRARY_PATH, or pass device="cpu"'
        )
    return module
