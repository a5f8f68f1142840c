"""Manifests, models and waiting, for every suite."""

import copy
import time
from pathlib import Path

import numpy as np

from fedkeel.spec.loader import parse_federation
from fedkeel.tensors.bundle import BundleLayout
from fedkeel.tensors.dtypes import DTYPE_NAMES, dtype_named
from fedkeel.tensors.layout import Layout

ROOT = Path(__file__).parent.parent
STATEFUL = {
    "aggregation": {"optimizer": {"name": "Yogi", "learningRate": 0.1, "biasCorrection": True}},
    "compression": {"upload": {"codec": "STC", "keep": 0.3}, "download": {"codec": "KC"}},
    "learner": {"entrypoint": "learners:Stateful", "optimizerState": "ContinueLocal"},
}
"""Settings under which the aggregator and the sites both carry state, error feedback included."""

QUESTIONS = {
    "rounds": None,
    "workflow": {"type": "Custom", "entrypoint": "learners:explore"},
    "learner": {"entrypoint": "learners:Answering"},
}
"""Settings for a custom workflow in which the aggregator and the sites both carry state."""


def manifest(name="test", sites=("a", "b"), learner=None, **spec):
    code = {} if "command" in (learner or {}) else {"entrypoint": "learners:Counter"}
    return copy.deepcopy(
        {
            "apiVersion": "fedkeel.io/v1alpha1",
            "kind": "Federation",
            "metadata": {"name": name},
            "spec": {
                "rounds": 2,
                "learner": code | (learner or {}),
                "collaborators": [site if isinstance(site, dict) else {"name": site} for site in sites],
                **spec,
            },
        }
    )


def federation(**options):
    return parse_federation(manifest(**options))


def awkward_model():
    """Every dtype, and the shapes and names that other systems have tripped on."""
    return {
        **{name: np.arange(5).astype(dtype_named(name)) for name in DTYPE_NAMES},
        "z/0-d counter": np.array(7),
        "empty": np.zeros((0, 3), np.float32),
        "transposed é aggregated": np.arange(6, dtype=np.float32).reshape(2, 3).T,
    }


def layout_of(model, buffers=()):
    """The layout of a bundle that holds only this model."""
    return BundleLayout.of(Layout.of(model, buffers))


def assert_identical(found, expected):
    assert sorted(found) == sorted(expected)
    for name, tensor in expected.items():
        assert (found[name].dtype, found[name].shape) == (tensor.dtype, tensor.shape), name
        assert found[name].tobytes() == tensor.tobytes(), name


def wait_until(condition, seconds=120):
    """Return the condition's first true value."""
    deadline = time.monotonic() + seconds
    while True:
        asked_at = time.monotonic()
        if value := condition():
            return value
        assert asked_at < deadline, f"still false after {seconds} s: {condition}"
        # A costly condition, such as an API call, would otherwise take a core from what it waits for.
        time.sleep(min(0.05 + 30 * (time.monotonic() - asked_at), 1))
