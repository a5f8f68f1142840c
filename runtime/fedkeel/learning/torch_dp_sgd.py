"""Runs one round of a TorchLearner's training by DP-SGD.

Each step samples records, works out the gradient of each, and has Opacus clip them and add them up.

The noisy sum is divided by the loader's `batch_size`. Opacus divides by the expected size of a sample, but
the size of the noise would then give away the number of records.
"""

import sys
from collections.abc import Iterable, Iterator, Sequence, Sized
from typing import Any, cast

import numpy as np
import torch
import xxhash
from opacus.optimizers import DPOptimizer
from torch.utils.data import DataLoader

from fedkeel import randomness
from fedkeel.api import Task
from fedkeel.learning import torch_seeds
from fedkeel.learning.torch_descent import Descent
from fedkeel.learning.torch_loop import Step, Tally
from fedkeel.learning.torch_record_gradients import Gradients, LossOf, RecordGradients
from fedkeel.learning.torch_state import parameters_of
from fedkeel.privacy import entropy
from fedkeel.privacy.dp_sgd import UnfitLearner
from fedkeel.spec.privacy import Privacy

_MAX_BATCH_MISMATCH = 4
"""A site warns if its samples are more than this many times as large as `batch_size`, or as small."""
_CHANGES_ITSELF = (
    "its training_step changes the module's weights or buffers, with no noise; only return the loss from it, "
    "and use no layer that learns in its forward pass, as with track_running_stats or max_norm"
)
_CHANGES_THE_OPTIMIZER = (
    "its training_step changes the optimizer's settings, so they would show how many records were drawn; "
    "step a scheduler from the optimizer's register_step_post_hook, or set learningRate in the manifest"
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
        # A parameter that no optimizer holds counts as frozen, so that it uses up none of the clip norm.
        held = {parameter for optimizer in descent.optimizers for parameter in parameters_of(optimizer)}
        self._trained = [found for found in module.parameters() if found.requires_grad and found in held]
        self._gradients = RecordGradients(module, self._trained, loss_of)
        self._drawn_count = 0
        self._has_had_a_gradient = False

    def run(self, steps: int, task: Task, score: Step) -> Tally:
        """Take the steps, unless the task is aborted. `score` gives the metrics, if those may leave."""
        # Dropout and augmentation must not follow a known seed. One more record would shift the draws of all
        # the records after it, and so change their gradients too.
        randomness.start_afresh()
        torch_seeds.follow_entropy()
        frozen = set(self._module.parameters()).difference(self._trained)
        constants = _digest([*frozen, *self._module.buffers()])
        tally = Tally()
        for _ in range(steps):
            if task.aborted:
                break
            self._step(score, tally)
        if _digest([*frozen, *self._module.buffers()]) != constants:
            raise UnfitLearner(_CHANGES_ITSELF)
        # These depend on the records, so they go to the site's log alone. A notice would leave the site.
        for doubt in self._doubts():
            print(f"Warning: {doubt}", file=sys.stderr)
        return tally

    def _doubts(self) -> Iterator[str]:
        if self._drawn_count and not self._has_had_a_gradient:
            yield (
                "No record had a gradient, so this round was only noise. Each record is scored alone, which "
                "makes a loss that compares records 0 or NaN; use a loss that has a meaning for one record"
            )
        expected = self.sample_rate * self.record_count
        ratio = expected / self._batch_size
        if not 1 / _MAX_BATCH_MISMATCH <= ratio <= _MAX_BATCH_MISMATCH:
            yield (
                f"A sample has about {expected:.0f} records, and batch_size is {self._batch_size}, so a "
                f"step is {ratio:.2g} times as large as a mean would make it; bring the two closer together"
            )

    def _step(self, score: Step, tally: Tally) -> None:
        """Take one step. An empty sample gets its noise and its step like any other."""
        weights = _digest(self._trained)
        settings = self._optimizer_settings()
        total = _NoisySum(self._trained, self._privacy, self._batch_size)
        sample = entropy.poisson_indices(self.record_count, self.sample_rate)
        self._drawn_count += len(sample)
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
        if self._optimizer_settings() != settings:
            raise UnfitLearner(_CHANGES_THE_OPTIMIZER)
        self._has_had_a_gradient = self._has_had_a_gradient or not total.is_zero()
        total.write_gradients()
        self._descent.follow_gradients()

    def _optimizer_settings(self) -> str:
        groups = [group for optimizer in self._descent.optimizers for group in optimizer.param_groups]
        return repr([{**group, "params": None} for group in groups])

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

    def add(self, gradients: Gradients) -> None:
        for parameter, gradient in zip(self._trained, gradients, strict=True):
            # NaN and infinity count as 0. They would pass through clipping, and show that a record was drawn.
            parameter.grad_sample = gradient.nan_to_num(0.0, 0.0, 0.0)
        self._opacus.clip_and_accumulate()
        for parameter in self._trained:
            del parameter.grad_sample

    def is_zero(self) -> bool:
        return not any(parameter.summed_grad.any() for parameter in self._trained)

    def write_gradients(self) -> None:
        for parameter in self._trained:
            total = parameter.summed_grad.cpu().numpy().astype(np.float64).reshape(-1)
            del parameter.summed_grad
            entropy.add_noise(total, self._deviation)
            mean = torch.from_numpy(total / self._batch_size).reshape(parameter.shape)
            parameter.grad = torch.empty_like(parameter).copy_(mean)


def _digest(tensors: Iterable[torch.Tensor]) -> str:
    digest = xxhash.xxh3_128()
    for tensor in tensors:
        digest.update(
            tensor.detach().to_dense().cpu().contiguous().reshape(-1).view(torch.uint8).numpy().data
        )
    return digest.hexdigest()
