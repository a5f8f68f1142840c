"""A workload as a fedkeel learner."""

from collections.abc import Mapping

import numpy as np

from fedkeel import Learner, Result, Site, Task
from workload import Workload


class PlusOne(Learner):
    def __init__(self, site: Site) -> None:
        self._workload = Workload(**site.config)

    def initial_model(self) -> Mapping[str, np.ndarray]:
        return self._workload.initial_model()

    def train(self, model: dict[str, np.ndarray], task: Task) -> Result:
        return Result(model={name: tensor + 1 for name, tensor in model.items()})


class Scoring(PlusOne):
    def evaluate(self, model: dict[str, np.ndarray], task: Task) -> Result:
        return Result(metrics={"loss": 1 / (1 + task.round)})
