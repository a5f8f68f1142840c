"""Workload X: what each simulated site holds and does, and a plain loop that does the same.

Every system trains the digits example's network with SGD, on 4 batches of 8 images for each drawn site.
"""

import itertools
import json
import sys
import time
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EXAMPLES_PER_SITE = 32
BATCH_SIZE = 8
LEARNING_RATE = 0.01
_TOLERANCE = 0.02
"""How far a model may be from the plain loop's, as a share of how far that one's last round moved it."""


@dataclass(frozen=True)
class Size:
    """How many sites there are, how many of them are drawn for each round, and how many rounds there are."""

    sites: int
    drawn: int
    rounds: int


def network() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.BatchNorm2d(16),
        nn.ReLU(),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.BatchNorm2d(32),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 4 * 4, 10),
    )


def first_network() -> nn.Module:
    torch.manual_seed(0)
    return network()


def examples_of(site: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Return a site's images and labels. An image is noise, with one brighter pixel for its label."""
    random = np.random.default_rng(site)
    labels = random.integers(10, size=EXAMPLES_PER_SITE)
    images = random.random((EXAMPLES_PER_SITE, 64), np.float32)
    images[np.arange(EXAMPLES_PER_SITE), 6 * labels] += 1
    return torch.from_numpy(images).view(-1, 1, 8, 8), torch.from_numpy(labels)


def loader_of(site: int) -> DataLoader:
    return DataLoader(TensorDataset(*examples_of(site)), batch_size=BATCH_SIZE)


def sgd(parameters: Iterable[nn.Parameter]) -> torch.optim.Optimizer:
    return torch.optim.SGD(parameters, lr=LEARNING_RATE)


def train(module: nn.Module, loader: DataLoader) -> None:
    optimizer = sgd(module.parameters())
    for images, labels in loader:
        optimizer.zero_grad()
        nn.functional.cross_entropy(module(images), labels).backward()
        optimizer.step()


def plain_loop(draws: Sequence[Sequence[int]]) -> tuple[list[dict[str, np.ndarray]], list[float]]:
    """Run FedAvg over each round's drawn sites. Return each round's weights, and the time of its end."""
    module = first_network()
    loaders = {site: loader_of(site) for site in itertools.chain(*draws)}
    model = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    models = []
    ends = []
    for drawn in draws:
        totals = {name: torch.zeros_like(tensor, dtype=torch.float64) for name, tensor in model.items()}
        for site in drawn:
            module.load_state_dict(model)
            train(module, loaders[site])
            for name, tensor in module.state_dict().items():
                totals[name] += tensor
        model = {name: (total / len(drawn)).to(model[name].dtype) for name, total in totals.items()}
        models.append({name: model[name].numpy() for name, _ in module.named_parameters()})
        ends.append(time.monotonic())
    return models, ends


def check(size: Size, draws: Sequence[Sequence[int]], final: Mapping[str, Sequence]) -> list[float]:
    """Require the weights that the plain loop gets from the same draws. Return that loop's round times."""
    counts = [len(set(drawn)) for drawn in draws]
    if counts != [size.drawn] * size.rounds:
        raise AssertionError(f"the rounds trained at {counts} sites")
    (*_, before, expected), ends = plain_loop(draws)
    error = _distance(expected, final) / _distance(expected, before)
    if not error < _TOLERANCE:
        raise AssertionError(f"the model is off by {error:.2g} times a round's change")
    return np.diff(ends).tolist()


def _distance(model: Mapping[str, np.ndarray], other: Mapping[str, Sequence]) -> float:
    return float(np.sqrt(sum(np.square(model[name] - np.asarray(other[name])).sum() for name in model)))


def size_in_arguments() -> Size:
    """Return the size that a peer's script was given. It is called as: SCRIPT SIZE_JSON RESULT_FILE."""
    return Size(**json.loads(sys.argv[1]))


def write_result(
    draws: Sequence[Sequence[int]], ends: Sequence[float], final: Mapping[str, torch.Tensor]
) -> None:
    """Write a peer's outcome to the file that its script was given."""
    model = {name: tensor.tolist() for name, tensor in final.items()}
    Path(sys.argv[2]).write_text(json.dumps([draws, np.diff(ends).tolist(), model]))
