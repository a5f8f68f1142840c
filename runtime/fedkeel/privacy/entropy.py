"""Noise and samples. They come from the system's entropy, because whoever knows a seed can undo them."""

import os
import secrets
from collections.abc import Iterable

import numpy as np

from fedkeel.tensors.dtypes import Array
from fedkeel.tensors.stored import BLOCK_ELEMENTS


def poisson_sample(sites: Iterable[str], rate: float) -> set[str]:
    """Each site is drawn by itself, so the sample may have any size, and may be empty."""
    random = secrets.SystemRandom()
    return {site for site in sites if random.random() < rate}


def add_noise(values: Array, deviation: float) -> None:
    """Add Gaussian noise to every element of a flat float64 array, by the Box-Muller transform."""
    for start in range(0, len(values), BLOCK_ELEMENTS):
        block = values[start : start + BLOCK_ELEMENTS]
        bits = np.frombuffer(os.urandom(16 * len(block)), np.uint64).reshape(2, -1)
        radial, angular = ((bits >> np.uint64(11)) + 1.0) / 2**53
        block += deviation * np.sqrt(-2 * np.log(radial)) * np.cos(2 * np.pi * angular)
