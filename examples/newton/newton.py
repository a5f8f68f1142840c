"""Logistic regression on four hospitals' records by Newton's method. It gives the fit of the pooled rows.

The data is the UCI Heart Disease set (Janosi, Steinbrunn, Pfisterer and Detrano, 1988; CC BY 4.0).
"""

from pathlib import Path

import numpy as np

from fedkeel import Ask, Finish, Learner, Result, Round, Site, Task

SOURCE = "https://archive.ics.uci.edu/dataset/45/heart+disease"
TERMS = ["intercept", "age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "thalach", "exang", "oldpeak"]


def fit(round: Round) -> Ask | Finish:
    """This runs in the aggregator. It sees only totals over the hospitals."""
    if round.number == 0:
        round.state["coefficients"] = np.zeros(len(TERMS))
        return Ask({"coefficients": round.state["coefficients"]})
    covariance = np.linalg.inv(round.totals["information"])
    step = covariance @ round.totals["gradient"]
    round.state["coefficients"] += step
    if np.abs(step).max() > 1e-10:
        return Ask({"coefficients": round.state["coefficients"]})
    return Finish(
        {
            "patients": round.totals["patients"],
            "coefficients": dict(zip(TERMS, round.state["coefficients"], strict=True)),
            "standardErrors": dict(zip(TERMS, np.sqrt(np.diag(covariance)), strict=True)),
            "covariance": covariance,
        }
    )


class Hospital(Learner):
    """This runs at each site, on the patients for whom every term is known."""

    def __init__(self, site: Site) -> None:
        path = Path(site.config["folder"], f"processed.{site.name}.data").expanduser()
        if not path.exists():
            raise FileNotFoundError(
                f"there is no {path.absolute()}; get the four processed.*.data files from {SOURCE}, "
                "and name their folder in spec.learner.config.folder"
            )
        rows = np.genfromtxt(path, delimiter=",", encoding="utf-8-sig", usecols=[*range(10), 13])
        rows = rows[~np.isnan(rows).any(axis=1)]
        self.terms = np.column_stack([np.ones(len(rows)), rows[:, :-1]])
        self.ill = rows[:, -1] > 0

    def answer(self, question: dict, task: Task) -> Result:
        log_odds = self.terms @ question["coefficients"]
        risk = 1 / (1 + np.exp(-log_odds))
        sums = {
            "patients": len(self.ill),
            "gradient": self.terms.T @ (self.ill - risk),
            "information": (self.terms.T * risk * (1 - risk)) @ self.terms,
        }
        loss = np.mean(np.logaddexp(0, log_odds) - self.ill * log_odds)
        return Result(sums=sums, weight=len(self.ill), metrics={"loss": loss})
