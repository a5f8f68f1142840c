"""Logistic regression on four hospitals' records: FLamby's Fed-Heart-Disease (Ogier du Terrail et al., 2022).

The data is the UCI Heart Disease set (Janosi, Steinbrunn, Pfisterer and Detrano, 1988; CC BY 4.0).
"""

from pathlib import Path

import numpy as np
import torch
from sklearn.model_selection import train_test_split
from torch.utils.data import DataLoader, TensorDataset

from fedkeel import Site
from fedkeel.learning.torch import TorchLearner

SOURCE = "https://archive.ics.uci.edu/dataset/45/heart+disease"


def records(folder: str, hospital: str) -> list[np.ndarray]:
    """Training rows and test rows, each with 13 features and then the label."""
    path = Path(folder, f"processed.{hospital}.data").expanduser()
    if not path.exists():
        raise FileNotFoundError(
            f"there is no {path.absolute()}; get the four processed.*.data files from {SOURCE}, "
            "and name their folder in spec.learner.config.folder"
        )
    rows = np.delete(np.genfromtxt(path, delimiter=",", encoding="utf-8-sig"), [10, 11, 12], axis=1)
    rows = rows[~np.isnan(rows).any(axis=1)]
    pain, ecg, ill = rows[:, [2]] == [2, 3, 4], rows[:, [6]] == [1, 2], rows[:, -1] > 0
    table = np.column_stack([np.delete(rows, [2, 6, -1], axis=1), pain, ecg, ill])
    # Switzerland has one healthy patient, which is too few to stratify.
    strata = ill if min(ill.sum(), (~ill).sum()) > 1 else None
    return train_test_split(table, train_size=0.66, test_size=1 - 0.66, random_state=43, stratify=strata)


def standardised(rows: np.ndarray, train: np.ndarray) -> TensorDataset:
    features = (rows - train.mean(axis=0)) / (train.std(axis=0, ddof=1) + 1e-9)
    return TensorDataset(torch.Tensor(features[:, :-1]), torch.Tensor(rows[:, -1:]))


class Heart(TorchLearner):
    def training_step(self, batch: list[torch.Tensor]) -> dict[str, torch.Tensor]:
        scores, ill = self.module(batch[0]), batch[1]
        loss = torch.nn.functional.binary_cross_entropy_with_logits(scores, ill)
        return {"loss": loss, "accuracy": ((scores > 0) == ill).float().mean()}


def build(site: Site) -> Heart:
    torch.manual_seed(site.seed)
    train, test = records(site.config["folder"], site.name)
    return Heart(
        torch.nn.Linear(13, 1),
        optimizer=torch.optim.SGD,
        train_data=DataLoader(standardised(train, train), batch_size=4, shuffle=True),
        evaluate_data=DataLoader(standardised(test, train), batch_size=256),
        steps=100,
        weight=len(train),
    )
