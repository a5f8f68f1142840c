"""torch learners for the tests that run real processes, locally and as pods."""

import time
from dataclasses import replace
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedkeel.learning.torch import TorchLearner

# Users seed at the top of a script too.
torch.manual_seed(0)


def network():
    return nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3), nn.Linear(8, 3))


class Small(TorchLearner):
    """Takes 8 steps a round. In round `holdAt` it stays in its fifth until the task is aborted."""

    def __init__(self, site):
        torch.set_num_threads(1)
        inputs = torch.randn(16, 4) + site.index
        data = DataLoader(TensorDataset(inputs, inputs.argmax(1) % 3), batch_size=4, shuffle=True)
        options = {"loss": nn.functional.cross_entropy, "optimizer": torch.optim.Adam, "epochs": 2}
        super().__init__(network(), train_data=data, evaluate_data=data, **options)
        self.site = site

    def train(self, model, task):
        self.task, self.ran = task, 0
        result = super().train(model, task)
        steps = task.optimizer_state and task.optimizer_state["0.weight/step"]
        return replace(result, metrics={**result.metrics, "ran": self.ran, "adam": steps or 0})

    def training_step(self, batch):
        if self.module.training:
            self.ran += 1
            if (self.task.round, self.ran) == (self.site.config.get("holdAt"), 5):
                self.hold()
        return super().training_step(batch)

    def hold(self):
        print("holding")
        Path(self.site.config["gate"], f"held-{self.site.name}").touch()
        while not self.task.aborted:
            time.sleep(0.02)
