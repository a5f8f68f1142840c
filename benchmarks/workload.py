"""Workload M: ResNet-18's shapes in float32 (45 MB) on 8 sites, each returning the weights plus 1."""

import numpy as np

SITES = 8


def shapes() -> dict[str, tuple[int, ...]]:
    found: dict[str, tuple[int, ...]] = {}

    def layer(name: str, outputs: int, inputs: int, kernel: int) -> None:
        found[f"{name}.conv.weight"] = (outputs, inputs, kernel, kernel)
        for part in ("weight", "bias", "running_mean", "running_var"):
            found[f"{name}.norm.{part}"] = (outputs,)

    layer("stem", 64, 3, 7)
    inputs = 64
    for block, width in enumerate((64, 64, 128, 128, 256, 256, 512, 512)):
        layer(f"block{block}.first", width, inputs, 3)
        layer(f"block{block}.second", width, width, 3)
        if width != inputs:
            layer(f"block{block}.shortcut", width, inputs, 1)
        inputs = width
    return found | {"head.weight": (1000, 512), "head.bias": (1000,)}


def initial_model() -> dict[str, np.ndarray]:
    random = np.random.default_rng(0)
    return {name: random.standard_normal(shape, np.float32) for name, shape in shapes().items()}


def check(final: dict[str, np.ndarray], rounds: int) -> None:
    for name, start in initial_model().items():
        np.testing.assert_allclose(final[name], start + rounds, atol=1e-4, err_msg=name)
