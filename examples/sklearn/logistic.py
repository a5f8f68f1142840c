"""scikit-learn's logistic regression on its bundled digits, with no torch."""

import numpy as np
from sklearn.datasets import load_digits
from sklearn.linear_model import SGDClassifier

from fedkeel import Learner, Result, Site, Task
from fedkeel.learning.partition import dirichlet

Model = dict[str, np.ndarray]
DIGITS = np.arange(10)


class Logistic(Learner):
    def __init__(self, site: Site) -> None:
        images, labels = load_digits(return_X_y=True)
        own = dirichlet(labels, site, alpha=site.config["alpha"])
        train, test = np.delete(own, np.s_[::5]), own[::5]
        self.train_data, self.test_data = ((images[part] / 16, labels[part]) for part in (train, test))

    def initial_model(self) -> Model:
        return {"coef": np.zeros((10, 64)), "intercept": np.zeros(10)}

    def train(self, model: Model, task: Task) -> Result:
        fitted = classifier(model, task).partial_fit(*self.train_data, classes=DIGITS)
        return Result(
            model={"coef": fitted.coef_, "intercept": fitted.intercept_}, weight=len(self.train_data[1])
        )

    def evaluate(self, model: Model, task: Task) -> Result:
        accuracy = classifier(model, task).score(*self.test_data)
        return Result(weight=len(self.test_data[1]), metrics={"accuracy": accuracy})


def classifier(model: Model, task: Task) -> SGDClassifier:
    made = SGDClassifier(
        loss="log_loss", learning_rate="constant", eta0=task.learning_rate, random_state=task.seed
    )
    made.classes_, made.coef_, made.intercept_ = DIGITS, model["coef"], model["intercept"]
    return made
