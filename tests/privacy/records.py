"""What the tests of Record privacy share."""

import warnings

import pytest
from opacus.accountants import RDPAccountant

RECORD = {"mode": "Record", "clipNorm": 1, "noiseMultiplier": 2}


def by_opacus(*spending, delta=1e-5):
    """Each of `spending` is a noise multiplier, a sample rate and a number of steps."""
    accountant = RDPAccountant()
    for noise_multiplier, sample_rate, steps in spending:
        for _ in range(steps):
            accountant.step(noise_multiplier=noise_multiplier, sample_rate=sample_rate)
    with warnings.catch_warnings(action="ignore"):
        return accountant.get_epsilon(delta)


def after(epochs, batches=5):
    return by_opacus((2, 1 / batches, epochs * batches))


def same(epsilon):
    return pytest.approx(epsilon, rel=1e-12)
