"""A large bfloat16 model as a fedkeel learner that takes little time and memory of its own.

All rows of all tensors are alike, so one row says what the whole model must hold.
"""

import time
from pathlib import Path

import numpy as np
from ml_dtypes import bfloat16

from fedkeel import Learner, Result, Site, Task

WIDTH = 4099
"""A prime, so that a block which lands in the wrong place shows."""
FIRST_ROW = np.random.default_rng(0).standard_normal(WIDTH).astype(bfloat16)
_LAYERS = 48


def shapes(megabytes: int) -> dict[str, tuple[int, int]]:
    """A quarter of the model is one tensor, so memory that followed the largest tensor would show."""
    layer_rows = max(1, round(megabytes * 10**6 * 0.75 / _LAYERS / FIRST_ROW.nbytes))
    layers = {f"layer{number}": (layer_rows, WIDTH) for number in range(_LAYERS)}
    return {"embedding": (layer_rows * _LAYERS // 3, WIDTH), **layers}


def trained_row(row: np.ndarray, weight: int) -> np.ndarray:
    return (row.astype(np.float32) * (1 - weight / 16)).astype(bfloat16)


class Shrinking(Learner):
    def __init__(self, site: Site) -> None:
        self._config = site.config

    def initial_model(self) -> dict[str, np.ndarray]:
        found = shapes(self._config["megabytes"])
        return {name: np.broadcast_to(FIRST_ROW, shape) for name, shape in found.items()}

    def train(self, model: dict[str, np.ndarray], task: Task) -> Result:
        weight = self._config["weight"]
        for tensor in model.values():
            tensor[...] = trained_row(tensor[-1], weight)
        return Result(model=model, weight=weight)

    def evaluate(self, model: dict[str, np.ndarray], task: Task) -> Result:
        """Hold the run up after one commit, until the benchmark has killed the aggregator."""
        if task.round == self._config["holdAt"]:
            gate = Path(self._config["gate"])
            gate.with_suffix(".held").touch()
            while not gate.exists():
                time.sleep(0.1)
        return Result(metrics={"loss": 1 / (1 + task.round)})
