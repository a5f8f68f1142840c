"""Accuracy against epsilon on the four hospitals' heart data. The argument is the folder of its files."""

import json
import runpy
import sys
from pathlib import Path
from statistics import mean, stdev

import numpy as np
import torch
from opacus.accountants.utils import get_noise_multiplier
from safetensors.torch import load_file
from torch.utils.data import DataLoader, TensorDataset

from fedkeel import Learner, Site
from runs import EXAMPLES, example, run

heart = runpy.run_path(str(EXAMPLES / "heart/heart.py"))
SEEDS = range(5)
HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
ROUNDS = 10
STEPS = 5
SAMPLE_RATE = 0.25
# Round numbers, because a site's own mean and deviation would let each record affect all the others. They are
# for age, sex, blood pressure, cholesterol, blood sugar, heart rate, angina, ST depression and five flags.
CENTRES = np.array([55, 0.5, 130, 200, 0.5, 140, 0.5, 1, *[0.5] * 5])
SCALES = np.array([10, 0.5, 20, 100, 0.5, 25, 0.5, 1, *[0.5] * 5])


def scaled(rows: np.ndarray) -> TensorDataset:
    return TensorDataset(torch.Tensor((rows[:, :-1] - CENTRES) / SCALES), torch.Tensor(rows[:, -1:]))


def build(site: Site) -> Learner:
    torch.manual_seed(site.seed)
    train, _ = heart["records"](site.config["folder"], site.name)
    data = DataLoader(scaled(train), batch_size=32, shuffle=True)
    return heart["Heart"](
        torch.nn.Linear(13, 1), optimizer=torch.optim.SGD, train_data=data, steps=STEPS, weight=len(train)
    )


def privacy_at(mode: str, epsilon: float) -> dict:
    """Return the settings with the least noise that keep the whole run within this epsilon."""
    is_record = mode == "Record"
    noise = get_noise_multiplier(
        target_epsilon=epsilon,
        target_delta=1e-5,
        sample_rate=SAMPLE_RATE if is_record else 1,
        steps=ROUNDS * STEPS if is_record else ROUNDS,
        accountant="rdp",
    )
    privacy = {"mode": mode, "clipNorm": 1, "noiseMultiplier": noise}
    return privacy | {"sampleRate": SAMPLE_RATE} if is_record else privacy


def trial(folder: str, privacy: dict | None, seed: int, test: TensorDataset) -> tuple[float, float]:
    """Return the last model's accuracy, and the epsilon that the run reported."""
    manifest = example("heart")
    learner = {"entrypoint": "record_privacy:build", "learningRate": 0.25, "config": {"folder": folder}}
    manifest["spec"] |= {"rounds": ROUNDS, "seed": seed, "learner": learner, "privacy": privacy}
    manifest["spec"] |= {"aggregation": {}, "evaluation": {}}
    module = torch.nn.Linear(13, 1)
    with run(manifest, "heart", "--workers=1") as output:
        module.load_state_dict(load_file(output / "last.safetensors"))
        last = json.loads((output / "history.jsonl").read_text().splitlines()[-1])
    features, ill = test.tensors
    return ((module(features) > 0) == ill).float().mean().item(), last.get("epsilon", np.inf)


if __name__ == "__main__":
    folder = str(Path(sys.argv[1]).absolute())
    test = scaled(np.concatenate([heart["records"](folder, hospital)[1] for hospital in HOSPITALS]))
    print(f"{len(test)} test records, of which {test.tensors[1].mean():.3f} are ill")
    print("| `mode` | Epsilon | `noiseMultiplier` | Accuracy |\n|---|---|---|---|")
    settings = [None, *(privacy_at("Record", epsilon) for epsilon in (8, 2, 1, 0.5)), privacy_at("Local", 8)]
    for privacy in settings:
        accuracies, epsilons = zip(*(trial(folder, privacy, seed, test) for seed in SEEDS), strict=True)
        cells = "none | | "
        if privacy:
            cells = f"{privacy['mode']} | {max(epsilons):.2f} | {privacy['noiseMultiplier']:.2f} "
        print(f"| {cells}| {mean(accuracies):.3f} ± {stdev(accuracies):.3f} |", flush=True)
