"""A small CNN on scikit-learn's bundled 8x8 digits. Each site sees mostly two or three of the ten."""

import numpy as np
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from fedkeel import Site
from fedkeel.learning.torch import TorchLearner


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


def split(site: Site) -> tuple[TensorDataset, TensorDataset]:
    """This site's training and held-out images. Every site draws the same lots, so none overlap."""
    digits = load_digits()
    lots = np.random.default_rng(site.seed)
    size = len(digits.target)
    at_home = lots.random(size) < site.config["skew"]
    owner = np.where(at_home, digits.target % site.count, lots.integers(site.count, size=size))
    held_out = lots.random(size) < 0.2
    images = torch.tensor(digits.images / 16, dtype=torch.float32).unsqueeze(1)
    labels = torch.tensor(digits.target)
    train, test = ((owner == site.index) & part for part in (~held_out, held_out))
    return TensorDataset(images[train], labels[train]), TensorDataset(images[test], labels[test])


def build(site: Site) -> TorchLearner:
    # Sums depend on how they are split over threads; with one, a laptop and a cluster agree bit for bit.
    torch.set_num_threads(1)
    torch.manual_seed(site.seed)
    train, test = split(site)
    return TorchLearner(
        network(),
        loss=nn.functional.cross_entropy,
        optimizer=lambda parameters: torch.optim.SGD(parameters, momentum=0.9),
        train_data=DataLoader(train, batch_size=site.config["batchSize"], shuffle=True),
        evaluate_data=DataLoader(test, batch_size=256),
    )
