"""A custom aggregation rule, and a toy learner on which to see it work."""

import numpy as np

from fedkeel import Learner, Result, Update


def clipped_mean(model: dict, updates: list[Update], state: dict, round: int) -> dict:
    """Shorten each update to a running median of the updates' lengths, then take the weighted mean.

    Only one site's tensor is loaded at a time, so memory does not grow with the number of sites.
    Counters, and masks that hold infinities, stay as they are.
    """
    floats = [
        name for name, tensor in model.items() if "float" in tensor.dtype.name and np.isfinite(tensor).all()
    ]

    def change(update: Update, name: str) -> np.ndarray:
        return update.tensors[name].astype(np.float64) - model[name]

    lengths = np.array([np.sqrt(sum(np.sum(change(u, name) ** 2) for name in floats)) for u in updates])
    state["limit"] = (state.get("limit", np.median(lengths)) + np.median(lengths)) / 2
    weights = np.array([update.weight for update in updates])
    shares = weights / weights.sum() * np.minimum(1, state["limit"] / np.maximum(lengths, 1e-12))
    for name in floats:
        model[name] = model[name] + sum(s * change(u, name) for s, u in zip(shares, updates, strict=True))
    return model


class Centre(Learner):
    """Moves half way to the centre of this site's points."""

    def __init__(self, site) -> None:
        self.points = np.random.default_rng(site.index).normal(site.config["centre"], size=(100, 2))

    def initial_model(self) -> dict:
        return {"centre": np.zeros(2)}

    def train(self, model: dict, task) -> Result:
        return Result(
            model={"centre": (model["centre"] + self.points.mean(axis=0)) / 2}, weight=len(self.points)
        )
