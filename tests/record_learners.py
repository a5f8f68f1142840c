"""A learner for the tests of Record privacy, locally and as pods."""

import time
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedkeel.learning.torch import TorchLearner

BATCH_SIZE = 4


def loader(count, seed):
    inputs = torch.randn(count, 4, generator=torch.Generator().manual_seed(seed))
    return DataLoader(TensorDataset(inputs, inputs[:, :2].argmax(1)), batch_size=BATCH_SIZE, shuffle=True)


class Patients(TorchLearner):
    """Has `records` records, and trains for one epoch a round.

    In round `holdAt` it waits for the file `go`: in its first step, or with `holdAfter` once it has trained.
    """

    def __init__(self, site):
        torch.set_num_threads(1)
        torch.manual_seed(0)
        super().__init__(
            nn.Linear(4, 2),
            loss=nn.functional.cross_entropy,
            optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.5),
            train_data=loader(site.config.get("records", 20), seed=1),
            evaluate_data=loader(50, seed=2),
        )
        self.site = site

    def train(self, model, task):
        self.task = task
        result = super().train(model, task)
        if self.site.config.get("holdAfter"):
            self.hold()
        return result

    def training_step(self, batch):
        if self.module.training and not self.site.config.get("holdAfter"):
            self.hold()
        return super().training_step(batch)

    def hold(self):
        if self.task.round != self.site.config.get("holdAt"):
            return
        gate = Path(self.site.config["gate"])
        (gate / f"held-{self.site.name}").touch()
        while not ((gate / "go").exists() or self.task.aborted):
            time.sleep(0.02)
