"""Runs one round of a TorchLearner's training.

The weights and the optimizers' state stay in torch's objects, and are copied out only for a checkpoint.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, Self

import numpy as np
import torch

from fedkeel.learning.torch_accuracy import Ratio
from fedkeel.learning.torch_descent import Descent, Scored
from fedkeel.learning.torch_entries import Entries
from fedkeel.learning.torch_seeds import generators_of
from fedkeel.learning.torch_state import live_tensors, load_slots, read_slots
from fedkeel.learning.trainer import Event, Input, Output, Trainer
from fedkeel.pooling.parts import Part
from fedkeel.scalars import as_number
from fedkeel.tensors.dtypes import Model
from fedkeel.tensors.frameworks import to_numpy, to_torch

Step = Callable[[Any], Scored]

_PARTS_PER_MERGE = 32
"""A pooled metric's batches are merged in groups, because each merge sorts all of the counts so far."""


@dataclass
class Tally:
    """Adds up the scores of batches."""

    weight: float = 0
    sums: dict[str, list[float]] = field(default_factory=dict)
    """For each metric, its weighted sum and its total weight."""
    odd: list[str] = field(default_factory=list)
    """The metrics that have been something other than a number. Checkpoints store this field by its name."""
    parts: dict[str, list[Part]] = field(default_factory=dict)
    """For each pooled metric, the parts of the batches."""

    @classmethod
    def from_state(cls, state: Mapping[str, Any]) -> Self:
        parts = {
            name: [Part(kind, data.tobytes()) for kind, data in saved]
            for name, saved in state.get("parts", {}).items()
        }
        return cls(**{**state, "parts": parts})

    def to_state(self) -> dict[str, Any]:
        """Return the tally as arrays and JSON values, for a checkpoint."""
        parts = {
            name: [(part.kind, np.frombuffer(part.data, np.uint8)) for part in kept]
            for name, kept in self.parts.items()
        }
        return vars(self) | {"parts": parts}

    def add(self, scores: Mapping[str, Any], weight: float) -> None:
        self.weight += weight
        has_means = weight and not _is_unlabelled(scores)
        for name, value in scores.items():
            if isinstance(value, Part):
                self._add_part(name, value)
                continue
            if not has_means:
                continue
            if isinstance(value, Ratio):
                self._add(name, *value)
                continue
            if isinstance(value, torch.Tensor):
                value = value.detach()
            number = as_number(value)
            if number is not None:
                self._add(name, number * weight, weight)
            elif name not in self.odd:
                self.odd.append(name)

    def metrics(self) -> dict[str, Any]:
        """Return each plain metric's mean, and each pooled metric of all batches.

        A metric that has never been a number is None, and the site leaves it out with a notice.
        """
        means = {name: hits / total for name, (hits, total) in self.sums.items() if total}
        pooled = {name: Part.merged(parts) for name, parts in self.parts.items()}
        for name in pooled.keys() & means.keys():
            # NaN is no mistake. A pooled metric is NaN for a batch with such a score, and then for the site.
            if math.isfinite(means[name]):
                raise ValueError(f"the metric {name!r} is pooled for some batches only; pool it for all")
        return dict.fromkeys(self.odd) | pooled | means

    def _add_part(self, name: str, part: Part) -> None:
        parts = self.parts.setdefault(name, [])
        if parts and parts[0].form != part.form:
            raise ValueError(
                f"the metric {name!r} is {parts[0].form} for one batch and {part.form} for another; "
                "make the batches agree"
            )
        parts.append(part.for_keeping())
        if len(parts) >= _PARTS_PER_MERGE:
            self.parts[name] = [Part.merged(parts).for_keeping()]

    def _add(self, name: str, hits: float, total: float) -> None:
        before = self.sums.get(name, [0, 0])
        self.sums[name] = [before[0] + hits, before[1] + total]


@dataclass(frozen=True)
class _Loader:
    """Wraps a loader, so that the Trainer does not take one that has a `shape` for an array."""

    batches: Iterable[Any]

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)


class Loop(Trainer):
    """A Trainer whose checkpoints hold a module and its optimizers."""

    def __init__(
        self,
        entries: Entries,
        descent: Descent,
        step: Step,
        data: Iterable[Any],
        *,
        epochs: int | None,
        steps: int | None,
        shares_frozen: bool,
    ) -> None:
        self._entries = entries
        self._descent = descent
        self._score = step
        self._shares_frozen = shares_frozen
        self.tally = Tally()
        super().__init__(
            self._descend,
            inputs=[Input("data")],
            outputs=[Output("loss")],
            data=_Loader(data),
            epochs=epochs,
            steps=steps,
            generators=generators_of(data),
        )
        if not steps:
            self.on("epochStart", self._reset_tally)

    def snapshot(self) -> tuple[Model, dict[str, Any]]:
        descent = self._descent
        if descent.is_left_to_the_user:
            raise TypeError("training_step runs backward itself, so what it keeps cannot be saved")
        if any(map(_has_hidden_state, descent.optimizers)):
            raise TypeError("the optimizer has a scheduler or a hook, whose state cannot be saved")
        model = {name: to_numpy(tensor) for name, tensor in self._live().items()}
        settings = [
            {key: value for key, value in group.items() if key != "params"} for group in self._groups()
        ]
        return model, {
            "slots": read_slots(descent.optimizers, self._entries.module),
            "groups": settings,
            "tally": self.tally.to_state(),
            "extras": self._entries.snapshot(),
            "scalers": [scaler.state_dict() for scaler in descent.scalers],
        }

    def restore(self, model: Model, state: dict[str, Any]) -> None:
        with torch.no_grad():
            for name, tensor in self._live().items():
                tensor.copy_(to_torch(model[name]))
        load_slots(self._descent.optimizers, self._entries.module, state["slots"])
        for group, saved in zip(self._groups(), state["groups"], strict=True):
            for stale in group.keys() - saved.keys() - {"params"}:
                del group[stale]
            group.update(saved)
        self.tally = Tally.from_state(state["tally"])
        self._entries.restore(state.get("extras", {}))
        for scaler, saved in zip(self._descent.scalers, state.get("scalers", ()), strict=False):
            scaler.load_state_dict(saved)

    def _may_stop_at_next_batch(self) -> bool:
        # Recording the generators takes a tenth of a small batch's time, and only an abort stops this loop.
        # An abort that comes while a batch is being fetched takes effect after that batch.
        return self._task.aborted

    def _groups(self) -> list[dict[str, Any]]:
        return [group for optimizer in self._descent.optimizers for group in optimizer.param_groups]

    def _live(self) -> dict[str, torch.Tensor]:
        # Shared parameters are saved even if frozen, because one may still change, as a moving average does.
        return live_tensors(self._descent.optimizers, self._entries.module, with_frozen=self._shares_frozen)

    def _reset_tally(self, event: Event) -> None:
        if event.batch == 0:
            self.tally = Tally()

    def _descend(self, batch: Any) -> Any:
        scores, weight = self._descent.step(lambda: self._score(batch))
        self.tally.add(scores, weight)
        return scores["loss"].detach()


def _is_unlabelled(scores: Mapping[str, Any]) -> bool:
    """Return whether every target of the batch is ignored, which makes its mean loss NaN."""
    accuracy = scores.get("accuracy")
    loss = scores.get("loss")
    has_no_label = isinstance(accuracy, Ratio) and not accuracy.total
    return has_no_label and isinstance(loss, torch.Tensor) and bool(loss.isnan().all())


def _has_hidden_state(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether the optimizer has a hook or a scheduler, whose state a checkpoint cannot reach."""
    has_hooks = any(getattr(optimizer, f"_optimizer_step_{when}_hooks", None) for when in ("pre", "post"))
    has_scheduler = any("initial_lr" in group for group in optimizer.param_groups)
    return has_hooks or has_scheduler
