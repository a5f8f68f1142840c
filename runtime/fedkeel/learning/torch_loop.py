"""A round of a TorchLearner's training. The weights and the optimizer's state stay in torch's objects."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from fedkeel.learning.torch_batches import Ratio
from fedkeel.learning.torch_state import live_tensors, load_slots, read_slots, to_numpy, to_torch
from fedkeel.learning.trainer import Event, Input, Output, Trainer
from fedkeel.tensors.dtypes import Model

Step = Callable[[Any], tuple[Mapping[str, Any], float]]
"""Gives a batch's scores and its weight."""


@dataclass
class Tally:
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


@dataclass(frozen=True)
class _Loader:
    """Keeps a loader that has a `shape` from being taken for an array."""

    batches: Iterable[Any]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)


class Loop(Trainer):
    def __init__(
        self,
        module: torch.nn.Module,
        optimizer: torch.optim.Optimizer,
        step: Step,
        data: Iterable[Any],
        *,
        epochs: int | None,
        steps: int | None,
        proximal_mu: float,
        shares_frozen: bool,
    ) -> None:
        self._shares_frozen = shares_frozen
        self._module, self._optimizer, self._score, self._mu = module, optimizer, step, proximal_mu
        self.tally = Tally()
        self._anchors = [
            (p, p.detach().clone()) for p in module.parameters() if proximal_mu and p.requires_grad
        ]
        samplers = (
            getattr(data, "sampler", None),
            getattr(getattr(data, "batch_sampler", None), "sampler", None),
        )
        generators = (getattr(owner, "generator", None) for owner in (data, *samplers))
        super().__init__(
            self._descend,
            inputs=[Input("data")],
            outputs=[Output("loss")],
            data=_Loader(data),
            epochs=epochs,
            steps=steps,
            generators=[generator for generator in generators if isinstance(generator, torch.Generator)],
        )
        if not steps:
            self.on("epochStart", self._count_afresh)

    def snapshot(self) -> tuple[Model, dict[str, Any]]:
        optimizer = self._optimizer
        hooks = (getattr(optimizer, f"_optimizer_step_{when}_hooks", None) for when in ("pre", "post"))
        if any(hooks) or any("initial_lr" in group for group in optimizer.param_groups):
            raise TypeError("the optimizer has a scheduler or a hook, whose state cannot be saved")
        model = {name: to_numpy(tensor) for name, tensor in self._live().items()}
        groups = [{k: v for k, v in group.items() if k != "params"} for group in optimizer.param_groups]
        return model, {
            "slots": read_slots(optimizer, self._module),
            "groups": groups,
            "tally": vars(self.tally),
        }

    def restore(self, model: Model, state: dict[str, Any]) -> None:
        with torch.no_grad():
            for name, tensor in self._live().items():
                tensor.copy_(to_torch(model[name]))
        load_slots(self._optimizer, self._module, state["slots"])
        for group, saved in zip(self._optimizer.param_groups, state["groups"], strict=True):
            for stale in group.keys() - saved.keys() - {"params"}:
                del group[stale]
            group.update(saved)
        self.tally = Tally(**state["tally"])

    def _live(self) -> dict[str, torch.Tensor]:
        # A shared parameter with no gradient may still move, as a moving average does.
        return live_tensors(self._optimizer, self._module, with_frozen=self._shares_frozen)

    def _count_afresh(self, event: Event) -> None:
        if event.batch == 0:
            self.tally = Tally()

    def _descend(self, batch: Any) -> torch.Tensor:
        scores, weight = self._score(batch)
        if not isinstance(loss := scores.get("loss"), torch.Tensor):
            raise TypeError("training_step returned no loss; return a tensor, or a dict with one as 'loss'")
        self._optimizer.zero_grad()
        loss.backward()
        for parameter, anchor in self._anchors:
            pull = self._mu * (parameter.detach() - anchor)
            parameter.grad = pull if parameter.grad is None else pull + parameter.grad
        self._optimizer.step()
        self.tally.add(scores, weight)
        return loss.detach()
