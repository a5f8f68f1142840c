"""SCAFFOLD (Karimireddy et al., https://arxiv.org/abs/1910.06378) for softmax regression on skewed digits.

Many local steps pull each site towards its own optimum. SCAFFOLD corrects every step by the difference
between the federation's mean gradient, c, and the site's own, c_i. This is the paper's Algorithm 1 with
option II.
"""

import numpy as np
from sklearn.datasets import load_digits

from fedkeel import Ask, Finish, Learner, Result, Round, Site, Task
from fedkeel.learning.partition import dirichlet

SHAPE = (65, 10)
"""There is a row for each pixel and one for the bias, and a column for each digit."""


def scaffold(round: Round) -> Ask | Finish:
    """This runs in the aggregator, which keeps the model and c."""
    state = round.state
    if round.number == 0:
        state["model"] = np.zeros(SHAPE)
        state["control"] = np.zeros(SHAPE)
    else:
        state["model"] += round.totals["model change"] / len(round.sites)
        state["control"] += round.totals["control change"] / round.site_count
    if round.number == round.config["rounds"]:
        return Finish({"model": state["model"]})
    return Ask({"model": state["model"], "control": state["control"]})


class Digits(Learner):
    """This runs at each site, which keeps its c_i as state."""

    def __init__(self, site: Site) -> None:
        images, labels = load_digits(return_X_y=True)
        own = dirichlet(labels, site, alpha=site.config["alpha"])
        self.images = np.column_stack([images[own] / 16, np.ones(len(own))])
        self.targets = np.eye(10)[labels[own]]
        self.steps = site.config["steps"]
        self.decay = site.config["weightDecay"]

    def answer(self, question: dict, task: Task) -> Result:
        start = question["model"]
        own_control = task.state.get("control", np.zeros(SHAPE))
        model = start.copy()
        for _ in range(self.steps):
            model -= task.learning_rate * (self.gradient(model) - own_control + question["control"])
        control_change = (start - model) / (self.steps * task.learning_rate) - question["control"]
        is_right = (self.images @ start).argmax(axis=1) == self.targets.argmax(axis=1)
        return Result(
            sums={"model change": model - start, "control change": control_change},
            state={"control": own_control + control_change},
            weight=len(is_right),
            metrics={"accuracy": is_right.mean()},
        )

    def gradient(self, model: np.ndarray) -> np.ndarray:
        scores = self.images @ model
        chances = np.exp(scores - scores.max(axis=1, keepdims=True))
        chances /= chances.sum(axis=1, keepdims=True)
        return self.images.T @ (chances - self.targets) / len(self.images) + self.decay * model
