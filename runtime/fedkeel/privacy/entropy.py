"""Draws noise, and samples of sites and of records, from the system's entropy.

No seed is used, because whoever knew it could subtract the noise and tell who was sampled.
"""

import math
import os
import secrets
from collections.abc import Iterable

import numpy as np

from fedkeel.tensors.dtypes import Array
from fedkeel.tensors.stored import BLOCK_ELEMENTS


def poisson_sample(sites: Iterable[str], rate: float) -> set[str]:
    """Draw each site independently with probability `rate`. The sample may have any size, even 0."""
    random = secrets.SystemRandom()
    return {site for site in sites if random.random() < rate}


def poisson_indices(count: int, rate: float) -> list[int]:
    """Draw each index below `count` independently with probability `rate`.

    The gaps between them are geometric. Drawing those takes one number for each index that is drawn.
    """
    if rate == 1:
        return list(range(count))
    random = secrets.SystemRandom()
    drawn: list[int] = []
    index = -1
    while True:
        index += 1 + int(math.log1p(-random.random()) / math.log1p(-rate))
        if index >= count:
            return drawn
        drawn.append(index)


def add_noise(values: Array, deviation: float) -> None:
    """Add Gaussian noise to every element of a flat float64 array, by the Box-Muller transform."""
    for start in range(0, len(values), BLOCK_ELEMENTS):
        block = values[start : start + BLOCK_ELEMENTS]
        bits = np.frombuffer(os.urandom(16 * len(block)), np.uint64).reshape(2, -1)
        # The top 53 bits of each word give a uniform number in (0, 1].
        radial, angular = ((bits >> np.uint64(11)) + 1.0) / 2**53
        block += deviation * np.sqrt(-2 * np.log(radial)) * np.cos(2 * np.pi * angular)
