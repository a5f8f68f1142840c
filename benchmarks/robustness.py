"""Trains the digits example on 10 sites, 2 of which send garbage, under each rule."""

from dataclasses import replace

import numpy as np

from fedkeel import Learner, Result, Site, Task
from runs import example, history

RULES = [
    (0, {"method": "WeightedMean"}),
    (2, {"method": "WeightedMean"}),
    (2, {"method": "Median"}),
    (2, {"method": "TrimmedMean", "trimFraction": 0.2}),
    (2, {"method": "Krum", "byzantine": 2}),
    (2, {"method": "Krum", "byzantine": 2, "selected": 8}),
    (2, {"method": "GeometricMedian"}),
]


def build(site: Site) -> Learner:
    """A hostile site still scores honestly, so that the accuracy covers every site's held-out images."""
    import digits

    learner = digits.build(site)
    honest = learner.train

    def garbage(model: dict[str, np.ndarray], task: Task) -> Result:
        result, noise = honest(model, task), np.random.default_rng(task.seed)
        floats = {name: noise.normal(0, 10, t.shape) for name, t in model.items() if t.dtype.kind == "f"}
        return replace(result, model={**result.model, **floats})

    if site.index < site.config["hostile"]:
        learner.train = garbage
    return learner


def final_accuracy(hostile: int, aggregation: dict) -> float:
    manifest = example("digits")
    spec = manifest["spec"]
    spec |= {"rounds": 40, "aggregation": aggregation, "collaborators": [{"name": "site", "replicas": 10}]}
    spec["learner"]["entrypoint"] = "robustness:build"
    spec["learner"]["config"] |= {"hostile": hostile, "skew": 0.3}
    return history(manifest, "digits", "--workers=2")[-1]["evaluate"]["accuracy"]


if __name__ == "__main__":
    print("| Hostile sites | `aggregation` | Accuracy |\n|---|---|---|")
    for hostile, aggregation in RULES:
        shown = ", ".join(f"{name}: {value}" for name, value in aggregation.items())
        print(f"| {hostile} | `{shown}` | {final_accuracy(hostile, aggregation):.3f} |", flush=True)
