"""Works out the gradient of each record's own loss, for DP-SGD.

Epsilon holds only if no record affects another's gradient. Opacus's hooks take that on trust from the module,
the loss and the collate function. Here each record is collated and scored as a batch of its own instead,
which is the way that Opacus calls "no_op". vmap does so for many records at once, where that gives the same.
"""

import random
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map

from fedkeel.learning import torch_batches
from fedkeel.privacy.dp_sgd import UnfitLearner

LossOf = Callable[[Any], torch.Tensor]
Gradients = list[torch.Tensor]
"""For each trained parameter, the gradients of some records, with the records along the first axis."""

_CLASS_LOSSES = (torch.nn.functional.cross_entropy, torch.nn.functional.nll_loss)


class RecordGradients:
    """Differentiates each record's loss with respect to `trained`, which are parameters of the module."""

    def __init__(self, module: torch.nn.Module, trained: list[torch.nn.Parameter], loss_of: LossOf) -> None:
        self._scoring = _Scoring(module, loss_of)
        self._trained = trained
        self._names = {parameter: name for name, parameter in self._scoring.named_parameters()}
        self._device = trained[0].device
        self._can_vectorise = True

    def of(self, singles: list[Any]) -> Iterator[Gradients]:
        """Yield the gradients of these batches of one record each, all at once if possible."""
        singles = [torch_batches.moved(single, self._device) for single in singles]
        if self._can_vectorise:
            try:
                gradients = self._all_at_once(singles)
            except UnfitLearner:
                raise
            except Exception as error:
                # vmap cannot trace everything, and records may differ in shape or in their keys. The loop
                # works for any of them, and raises any error that is the learner's own.
                self._can_vectorise = False
                print(f"DP-SGD takes one record at a time, which is slower, because of: {error!s:.200}")
            else:
                yield gradients
                return
        yield from map(self._alone, singles)

    def _all_at_once(self, singles: list[Any]) -> Gradients:
        weights = {name: parameter.detach() for parameter, name in self._names.items()}
        trained = {self._names[parameter]: parameter.detach() for parameter in self._trained}

        def loss(trained: dict[str, torch.Tensor], single: Any) -> Any:
            return torch.func.functional_call(self._scoring, weights | trained, (single,))

        stacked = tree_map(lambda *parts: torch.stack(parts), *singles)
        of_each = torch.func.vmap(torch.func.grad_and_value(loss), in_dims=(None, 0), randomness="different")
        draws = _place_of_generators()
        gradients, losses = of_each(trained, stacked)
        # Only the module's own references to its parameters are swapped. A use of any other has no gradient.
        if losses.requires_grad:
            raise ValueError("a parameter that the step reaches other than through the module")
        if _place_of_generators() != draws:
            raise ValueError("a draw from Python's or numpy's generator, which all records would share")
        return list(gradients.values())

    def _alone(self, single: Any) -> Gradients:
        try:
            loss = self._scoring(single)
        except Exception as error:
            error.add_note("Under Record privacy, training_step is given batches of one record.")
            raise
        if any(parameter.grad is not None for parameter in self._trained):
            raise UnfitLearner("its training_step runs backward itself; only return the loss from it")
        # A step may return a constant for a batch with nothing to learn from, which one record often is.
        if not loss.requires_grad:
            return [torch.zeros_like(parameter).unsqueeze(0) for parameter in self._trained]
        found = torch.autograd.grad(loss, self._trained, materialize_grads=True)
        return [gradient.to_dense().unsqueeze(0) for gradient in found]


class _Scoring(torch.nn.Module):
    """Makes a module of the learner's step, so that `functional_call` can swap its parameters."""

    def __init__(self, module: torch.nn.Module, loss_of: LossOf) -> None:
        super().__init__()
        self.module = module
        self._loss_of = loss_of

    def forward(self, batch: Any) -> torch.Tensor:
        with _ClassWeightGuard():
            return self._loss_of(batch).reshape(())


class _ClassWeightGuard(TorchFunctionMode):
    """Refuses a weighted mean over one target. It divides by that target's weight, so no class counts more.

    A loss may be any function, so the torch functions that it calls are watched.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        options = kwargs or {}
        is_weighted = func in _CLASS_LOSSES and options["weight"] is not None
        if is_weighted and options["reduction"] == "mean" and args[1].numel() == 1:
            raise UnfitLearner(
                "each record is scored alone, so the loss's own mean would cancel the weight of its class; "
                'give the loss reduction="none", and call .mean() on what it returns'
            )
        return func(*args, **options)


def _place_of_generators() -> object:
    """Return a value that changes with each draw from Python's or numpy's global generator."""
    _name, words, *position = np.random.get_state()
    return random.getstate(), np.asarray(words).tobytes(), position
