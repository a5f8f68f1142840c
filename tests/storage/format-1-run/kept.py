"""Uses every kind of site state, and no random generator, whose stream might change."""

import numpy as np

from fedkeel import Learner, Result


class Kept(Learner):
    def __init__(self, site):
        self.centre = np.arange(12, dtype=np.float32) ** 2 / 16 * (2 * site.index - 0.75)

    def initial_model(self):
        return {"w": np.zeros(12, np.float32), "own": np.ones(1, np.float32), "steps": np.array(0)}

    def train(self, model, task):
        velocity = 0.5 * task.optimizer_state.get("velocity", 0) + self.centre - model["w"]
        count = task.state.get("count", 0) + 1
        w = model["w"] + velocity * model["own"] / count
        trained = {"w": w, "own": model["own"] * 0.75, "steps": model["steps"] + 1}
        return Result(model=trained, state={"count": count}, optimizer_state={"velocity": velocity})

    def evaluate(self, model, task):
        return Result(metrics={"loss": np.abs(model["w"] - self.centre).max()})
