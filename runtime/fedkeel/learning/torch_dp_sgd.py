"""Runs one round of a TorchLearner's training by DP-SGD.

Each step samples records, works out the gradient of each, and has Opacus clip them and add them up.

Epsilon holds only if no record affects another's gradient. Opacus's hooks take that on trust from the module,
the loss and the collate function. Here each record is collated and scored as a batch of its own instead,
which is the way that Opacus calls "no_op". vmap does so for many records at once.

The noisy sum is divided by the loader's `batch_size`. Opacus divides by the expected size of a sample, but
the size of the noise would then give away the number of records.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from typing import Any, cast

import numpy as np
import torch
import xxhash
from opacus.optimizers import DPOptimizer
from torch.utils.data import DataLoader, default_collate

from fedkeel import randomness
from fedkeel.api import Task
from fedkeel.learning import torch_batches, torch_seeds
from fedkeel.learning.torch_descent import Descent
from fedkeel.learning.torch_loop import Step, Tally
from fedkeel.privacy import entropy
from fedkeel.privacy.dp_sgd import UnfitLearner
from fedkeel.spec.privacy import Privacy

LossOf = Callable[[Any], torch.Tensor]
_Gradients = list[torch.Tensor]
"""For each trained parameter, the gradients of some records, with the records along the first axis."""

_CHANGES_ITSELF = (
    "its training_step changes the module's weights or buffers, with no noise; only return the loss from it, "
    "and use no layer that learns in its forward pass, as with track_running_stats or max_norm"
)


class DpSgd:
    """Trains a module on the records of a loader's dataset. The loader's own sampler is not used."""

    def __init__(
        self,
        module: torch.nn.Module,
        loader: DataLoader[Any],
        privacy: Privacy,
        descent: Descent,
        loss_of: LossOf,
    ) -> None:
        self.record_count = len(cast(Sized, loader.dataset))
        self.sample_rate = privacy.sample_rate or 1 / max(1, len(loader))
        self.steps_per_epoch = round(1 / self.sample_rate)
        self._module = module
        self._loader = loader
        self._batch_size = cast(int, loader.batch_size)
        self._privacy = privacy
        self._descent = descent
        self._gradients = _RecordGradients(module, loss_of)
        self._trained = list(self._gradients.trained.values())

    def run(self, steps: int, task: Task, score: Step) -> Tally:
        """Take the steps, unless the task is aborted. `score` gives the metrics, if those may leave."""
        # Dropout and augmentation must not follow a known seed. One more record would shift the draws of all
        # the records after it, and so change their gradients too.
        randomness.start_afresh()
        torch_seeds.follow_entropy()
        frozen = [parameter for parameter in self._module.parameters() if not parameter.requires_grad]
        constants = _digest([*frozen, *self._module.buffers()])
        tally = Tally()
        for _ in range(steps):
            if task.aborted:
                break
            self._step(score, tally)
        if _digest([*frozen, *self._module.buffers()]) != constants:
            raise UnfitLearner(_CHANGES_ITSELF)
        return tally

    def _step(self, score: Step, tally: Tally) -> None:
        """Take one step. An empty sample gets its noise and its step like any other."""
        weights = _digest(self._trained)
        total = _NoisySum(self._trained, self._privacy, self._batch_size)
        sample = entropy.poisson_indices(self.record_count, self.sample_rate)
        # A sample is worked through in parts, so that `batch_size` bounds the memory.
        for start in range(0, len(sample), self._batch_size):
            records = self._fetch(sample[start : start + self._batch_size])
            for gradients in self._gradients.of([self._loader.collate_fn([record]) for record in records]):
                total.add(gradients)
            if self._privacy.discloses("TrainingMetrics"):
                with torch.no_grad():
                    tally.add(*score(self._loader.collate_fn(records)))
        if _digest(self._trained) != weights:
            raise UnfitLearner(_CHANGES_ITSELF)
        total.write_gradients()
        self._descent.follow_gradients()

    def _fetch(self, indices: list[int]) -> list[Any]:
        return [self._loader.dataset[index] for index in indices]


class _NoisySum:
    """One step's sum of clipped gradients. Opacus clips and adds, and the noise is the system's entropy.

    Opacus's own noise would come from torch's generator, which is not a cryptographic one.
    """

    def __init__(self, trained: Sequence[Any], privacy: Privacy, batch_size: int) -> None:
        self._trained = trained
        self._deviation = privacy.deviation
        self._batch_size = batch_size
        # This optimizer never steps. It only shows Opacus the parameters, which the user's may share out.
        self._opacus = DPOptimizer(
            torch.optim.Optimizer(trained, {}),
            noise_multiplier=privacy.noise_multiplier,
            max_grad_norm=privacy.clip_norm,
            expected_batch_size=batch_size,
        )
        for parameter in trained:
            parameter.grad = None
            parameter.summed_grad = torch.zeros_like(parameter)

    def add(self, gradients: _Gradients) -> None:
        for parameter, gradient in zip(self._trained, gradients, strict=True):
            # NaN and infinity count as 0. They would pass through clipping, and show that a record was drawn.
            parameter.grad_sample = gradient.nan_to_num(0.0, 0.0, 0.0)
        self._opacus.clip_and_accumulate()
        for parameter in self._trained:
            del parameter.grad_sample

    def write_gradients(self) -> None:
        for parameter in self._trained:
            total = parameter.summed_grad.cpu().numpy().astype(np.float64).reshape(-1)
            del parameter.summed_grad
            entropy.add_noise(total, self._deviation)
            mean = torch.from_numpy(total / self._batch_size).reshape(parameter.shape)
            parameter.grad = torch.empty_like(parameter).copy_(mean)


class _RecordGradients:
    """Works out the gradient of each record's own loss."""

    def __init__(self, module: torch.nn.Module, loss_of: LossOf) -> None:
        self._scoring = _Scoring(module, loss_of)
        self.trained = {
            name: found for name, found in self._scoring.named_parameters() if found.requires_grad
        }
        self._device = next(module.parameters()).device
        self._can_vectorise = True

    def of(self, singles: list[Any]) -> Iterator[_Gradients]:
        """Yield the gradients of these batches of one record each, all at once if possible."""
        if self._can_vectorise:
            try:
                gradients = self._all_at_once(singles)
            except Exception as error:
                # vmap cannot trace everything, and records may differ in shape. The loop gives the same
                # gradients, and raises any error that is the learner's own.
                self._can_vectorise = False
                print(f"DP-SGD takes one record at a time, which is slower, because of: {error!s:.200}")
            else:
                yield gradients
                return
        yield from map(self._alone, singles)

    def _all_at_once(self, singles: list[Any]) -> _Gradients:
        def loss(weights: dict[str, torch.Tensor], single: Any) -> Any:
            return torch.func.functional_call(self._scoring, weights, (single,))

        weights = {name: parameter.detach() for name, parameter in self.trained.items()}
        stacked = torch_batches.moved(default_collate(singles), self._device)
        of_each = torch.func.vmap(torch.func.grad(loss), in_dims=(None, 0), randomness="different")
        return list(of_each(weights, stacked).values())

    def _alone(self, single: Any) -> _Gradients:
        trained = list(self.trained.values())
        try:
            loss = self._scoring(torch_batches.moved(single, self._device))
        except Exception as error:
            error.add_note("Under Record privacy, training_step is given batches of one record.")
            raise
        if any(parameter.grad is not None for parameter in trained):
            raise UnfitLearner("its training_step runs backward itself; only return the loss from it")
        found = torch.autograd.grad(loss, trained, materialize_grads=True)
        return [gradient.to_dense().unsqueeze(0) for gradient in found]


class _Scoring(torch.nn.Module):
    """Makes a module of the learner's step, so that `functional_call` can swap its parameters."""

    def __init__(self, module: torch.nn.Module, loss_of: LossOf) -> None:
        super().__init__()
        self.module = module
        self._loss_of = loss_of

    def forward(self, batch: Any) -> torch.Tensor:
        return self._loss_of(batch).reshape(())


def _digest(tensors: Iterable[torch.Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for tensor in tensors:
        digest.update(
            tensor.detach().to_dense().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
        )
    return digest.hexdigest()
