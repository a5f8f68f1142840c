"""Workload X on Apple's pfl, in one process. It runs in the peers' own venv."""

import functools
import random
import time

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.callback.base import TrainingProcessCallback
from pfl.data.dataset import Dataset
from pfl.data.federated_dataset import FederatedDataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.metrics import Metrics
from pfl.model.pytorch import PyTorchModel

import simulation_task as task


class Clock(TrainingProcessCallback):
    """Records when each round ends."""

    def __init__(self) -> None:
        self.ends: list[float] = []

    def after_central_iteration(self, *_: object, **__: object) -> tuple[bool, Metrics]:
        self.ends.append(time.monotonic())
        return False, Metrics()


def main(size: task.Size) -> None:
    module = task.first_network()

    def loss(images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(module(images), labels)

    module.loss = loss
    module.metrics = lambda *_: {}
    draws = [random.sample(range(size.sites), size.drawn) for _ in range(size.rounds)]
    sites = iter([site for drawn in draws for site in drawn])
    examples_of = functools.cache(task.examples_of)
    data = FederatedDataset(lambda site: Dataset(examples_of(site), user_id=str(site)), lambda: next(sites))
    clock = Clock()
    FederatedAveraging().run(
        NNAlgorithmParams(
            central_num_iterations=size.rounds,
            evaluation_frequency=size.rounds + 1,
            train_cohort_size=size.drawn,
            val_cohort_size=None,
        ),
        SimulatedBackend(training_data=data, val_data=None),
        PyTorchModel(module, torch.optim.SGD, torch.optim.SGD(module.parameters(), lr=1)),
        NNTrainHyperParams(
            local_num_epochs=1, local_learning_rate=task.LEARNING_RATE, local_batch_size=task.BATCH_SIZE
        ),
        NNEvalHyperParams(local_batch_size=None),
        callbacks=[clock],
        send_metrics_to_platform=False,
    )
    task.write_result(draws, clock.ends, module.state_dict())


if __name__ == "__main__":
    main(task.size_in_arguments())
