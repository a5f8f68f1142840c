"""Plays back a recorded training, so that a round has a real model's bytes and takes no time to train.

A run has one round more than was recorded. That round only marks the end of the one before: the site checks
the model that it is given, and returns it.
"""

from pathlib import Path

import ml_dtypes
import numpy as np
from safetensors.numpy import load_file

from links import Meter

SITES = 2
DTYPES = {"float32": np.dtype(np.float32), "bfloat16": np.dtype(ml_dtypes.bfloat16)}
Model = dict[str, np.ndarray]


def global_file(recording: Path, round: int) -> Path:
    return recording / f"{round}.safetensors"


def site_file(recording: Path, round: int, site: int) -> Path:
    return recording / f"{round}-site-{site}.safetensors"


def load(file: Path) -> Model:
    return dict(sorted(load_file(file).items()))


def check(model: Model, recorded: Path) -> None:
    """The models have to be equal, except that Flower's float32 mean may round a subnormal differently."""
    for name, wanted in load(recorded).items():
        if not np.allclose(model[name].astype(np.float32), wanted.astype(np.float32), rtol=0, atol=1e-37):
            raise AssertionError(f"{name} is not as in {recorded}")


class Replay:
    """One site's part in a recording."""

    def __init__(self, recording: Path, rounds: int, site: int, link: Path) -> None:
        self._models = {round: load(site_file(recording, round, site)) for round in range(1, rounds + 1)}
        self._last = global_file(recording, rounds)
        self._meter = Meter(link)

    def train(self, model: Model, round: int) -> Model:
        self._meter.mark(round)
        if round in self._models:
            return self._models[round]
        check(model, self._last)
        return model
