"""FLamby's Fed-Heart-Disease table. The argument is the folder of the four processed.*.data files."""

import runpy
import sys
from pathlib import Path
from statistics import mean, stdev

import numpy as np
import torch
from safetensors.torch import load_file
from torch.utils.data import DataLoader

from fedkeel import Task
from runs import EXAMPLES, example, run

heart = runpy.run_path(str(EXAMPLES / "heart/heart.py"))
SEEDS = range(42, 47)
HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
ADAPTIVE = {"beta1": 0.9, "tau": 1e-8}
FEDERATED = {
    "FedAvg": (0.001, {}),
    "FedAdagrad": (0.003162, {"name": "Adagrad", "learningRate": 0.316228, **ADAPTIVE}),
    "FedAdam": (0.01, {"name": "Adam", "learningRate": 0.01, "beta2": 0.999, **ADAPTIVE}),
    "FedYogi": (0.003162, {"name": "Yogi", "learningRate": 0.01, "beta2": 0.999, **ADAPTIVE}),
}


def federated(folder: str, method: str, seed: int) -> torch.nn.Module:
    manifest, (rate, optimizer) = example("heart"), FEDERATED[method]
    manifest["spec"] |= {"seed": seed, "aggregation": {"optimizer": optimizer}, "evaluation": {}}
    manifest["spec"]["learner"] |= {"learningRate": rate, "config": {"folder": folder}}
    module = torch.nn.Linear(13, 1)
    with run(manifest, "heart", "--workers=1") as output:
        module.load_state_dict(load_file(output / "last.safetensors"))
    return module


def alone(train: np.ndarray, seed: int) -> torch.nn.Module:
    torch.manual_seed(seed)
    data = DataLoader(heart["standardised"](train, train), batch_size=4, shuffle=True)
    learner = heart["Heart"](torch.nn.Linear(13, 1), optimizer=torch.optim.Adam, train_data=data, epochs=50)
    learner.train(dict(learner.initial_model()), Task(seed=seed, learning_rate=0.001))
    return learner.module


def accuracy(module: torch.nn.Module, train: np.ndarray, test: np.ndarray) -> float:
    features, ill = heart["standardised"](test, train).tensors
    return ((module(features) > 0) == ill).float().mean().item()


if __name__ == "__main__":
    folder = str(Path(sys.argv[1]).absolute())
    splits = {hospital: heart["records"](folder, hospital) for hospital in HOSPITALS}
    pooled = [np.concatenate(parts) for parts in zip(*splits.values(), strict=True)]
    print(f"| Trained | Pooled test set | {' | '.join(HOSPITALS)} |\n|---|---|{'---|' * len(HOSPITALS)}")
    trainings = {"pooled": pooled[0]} | {
        f"{hospital} alone": train for hospital, (train, _) in splits.items()
    }
    for name in (*trainings, *FEDERATED):
        modules = [
            alone(trainings[name], s) if name in trainings else federated(folder, name, s) for s in SEEDS
        ]
        overall = [accuracy(module, *pooled) for module in modules]
        by_site = (f"{mean(accuracy(module, *split) for module in modules):.3f}" for split in splits.values())
        print(f"| {name} | {mean(overall):.3f} ± {stdev(overall):.3f} | {' | '.join(by_site)} |", flush=True)
