"""Trains a small network on one share of scikit-learn's digits."""

import argparse

import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def load(share: int, shares: int) -> tuple[TensorDataset, TensorDataset]:
    images, labels = load_digits(return_X_y=True)
    x = torch.tensor(images[share::shares] / 16, dtype=torch.float32)
    y = torch.tensor(labels[share::shares])
    return TensorDataset(x[100:], y[100:]), TensorDataset(x[:100], y[:100])


def train(net: nn.Module, optimizer: torch.optim.Optimizer, data: TensorDataset) -> None:
    net.train()
    for x, y in DataLoader(data, batch_size=32, shuffle=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(net(x), y).backward()
        optimizer.step()


def test(net: nn.Module, data: TensorDataset) -> dict[str, float]:
    net.eval()
    x, y = data.tensors
    with torch.no_grad():
        return {"accuracy": (net(x).argmax(1) == y).float().mean().item()}


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--share", type=int, default=0)
    parser.add_argument("--shares", type=int, default=1)
    arguments = parser.parse_args()
    torch.manual_seed(0)
    training, testing = load(arguments.share, arguments.shares)
    net = nn.Sequential(nn.Linear(64, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Dropout(0.1), nn.Linear(64, 10))
    optimizer = torch.optim.Adam(net.parameters(), lr=0.01)
    train(net, optimizer, training)
    scores = test(net, testing)
    print(scores)


if __name__ == "__main__":
    main()
