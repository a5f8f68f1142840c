"""The float32 models of the benchmarks. Each site returns the weights plus 1."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

Shapes = dict[str, tuple[int, ...]]


def _layers(width: int) -> Shapes:
    parts = {"weight": (width, width), "bias": (width,)}
    return {f"layer{layer}.{part}": shape for layer in range(31) for part, shape in parts.items()}


def _resnet18() -> Shapes:
    found: Shapes = {}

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


def _gpt2() -> Shapes:
    width = 768
    weights: Shapes = {}
    for block in range(12):
        weights |= {
            f"h{block}.ln_1": (width,),
            f"h{block}.attn.c_attn": (width, 3 * width),
            f"h{block}.attn.c_proj": (width, width),
            f"h{block}.ln_2": (width,),
            f"h{block}.mlp.c_fc": (width, 4 * width),
            f"h{block}.mlp.c_proj": (4 * width, width),
        }
    found: Shapes = {"wte.weight": (50257, width), "wpe.weight": (1024, width)}
    for name, shape in (weights | {"ln_f": (width,)}).items():
        found |= {f"{name}.weight": shape, f"{name}.bias": shape[-1:]}
    return found


def _megabytes(count: int) -> Shapes:
    return {f"layer{layer}.weight": (1000, 1000) for layer in range(count // 4)}


MODELS = {"1 MB": _layers(90), "10 MB": _layers(284), "ResNet-18": _resnet18(), "GPT-2": _gpt2()}
MODELS |= {f"{count} MB": _megabytes(count) for count in (24, 80, 256)}


@dataclass(frozen=True)
class Workload:
    model: str
    sites: int
    rounds: int

    @property
    def nbytes(self) -> int:
        return sum(4 * int(np.prod(shape)) for shape in MODELS[self.model].values())

    def initial_model(self) -> dict[str, np.ndarray]:
        random = np.random.default_rng(0)
        return {name: random.standard_normal(shape, np.float32) for name, shape in MODELS[self.model].items()}

    def check(self, final: Mapping[str, np.ndarray]) -> None:
        """A lost or doubled round is off by 1, far more than float32's rounding adds up to."""
        for name, start in self.initial_model().items():
            if not np.abs(final[name] - start - self.rounds).max() < 0.01:
                raise AssertionError(f"{name} is not its first value plus {self.rounds}")

    def largest_error(self, final: Mapping[str, np.ndarray]) -> float:
        """Return how far the worst value lies from its first value plus the number of rounds."""
        starts = self.initial_model().items()
        return max(np.abs(final[name].astype(float) - start - self.rounds).max() for name, start in starts)


WORKLOADS = {
    "S": Workload("1 MB", sites=4, rounds=100),
    "W": Workload("1 MB", sites=50, rounds=20),
    "M": Workload("ResNet-18", sites=8, rounds=12),
    "L": Workload("GPT-2", sites=2, rounds=8),
}
