"""A learner whose float32 model is new random bits in every round, so that no codec can shrink a transfer.

The mean of different random models would compress a little. So all sites return the same bits, and their mean
is those bits too. One small tensor differs from site to site, and shows that each site was counted once.
"""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from fedkeel import Learner, Result, Site, Task
from links import Meter
from workload import MODELS, Workload

_SHARES = "shares"
_HIGHEST_EXPONENT_BIT = 1 << 30


def random_model(workload: Workload, round: int) -> dict[str, np.ndarray]:
    random = np.random.default_rng(round)
    model = {}
    for name, shape in MODELS[workload.model].items():
        bits = random.integers(2**32, size=shape, dtype=np.uint32)
        model[name] = bits.view(np.float32)
        bits[~np.isfinite(model[name])] ^= _HIGHEST_EXPONENT_BIT
    return model


def check(workload: Workload, last_model: Path) -> None:
    final = load_file(last_model)
    for name, wanted in random_model(workload, workload.rounds).items():
        if not np.array_equal(final[name], wanted):
            raise AssertionError(f"{name} in {last_model} is not what the sites sent")
    if not np.allclose(final[_SHARES], 1 / workload.sites):
        raise AssertionError(f"the sites' shares of {last_model} are {final[_SHARES]}")


class Noise(Learner):
    """Makes all its models beforehand, so that a round holds nothing but fedkeel's work."""

    def __init__(self, site: Site) -> None:
        config = dict(site.config)
        link = config.pop("link", None)
        self._meter = Meter(Path(link)) if link else None
        workload = Workload(**config)
        share = {_SHARES: np.eye(workload.sites, dtype=np.float32)[site.index]}
        self._models = [random_model(workload, round) | share for round in range(workload.rounds + 1)]

    def initial_model(self) -> Mapping[str, np.ndarray]:
        return self._models[0]

    def train(self, model: dict[str, np.ndarray], task: Task) -> Result:
        if self._meter:
            self._meter.mark(task.round)
        return Result(model=self._models[task.round])
