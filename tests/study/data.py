"""Tables for the tests of statistics and trees."""

import numpy as np
import pandas as pd
import pytest

from tests.builders import ROOT

HEART = ROOT.parent / "shared/data/heart"
HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
HEART_COLUMNS = "age sex cp trestbps chol fbs restecg thalach exang oldpeak slope ca thal num".split()  # noqa: SIM905
needs_heart = pytest.mark.skipif(not HEART.exists(), reason="the heart data is not here")


def heart():
    return {
        site: pd.read_csv(HEART / f"processed.{site}.data", names=HEART_COLUMNS, na_values="?")
        for site in HOSPITALS
    }


def patients(rows, seed=0):
    """Made-up rows whose class depends on a number, a category, and on whether a value is missing."""
    random = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "age": random.integers(20, 90, rows),
            "dose": random.lognormal(0, 2, rows),
            "lab": np.where(random.random(rows) < 0.3, np.nan, random.normal(-3, 1, rows)),
            "ward": random.choice(["east", "north", "south", "west", "annex", None], rows),
        }
    )
    risk = (frame.age - 55) / 20 + 2 * frame.ward.isin(["east", "south"]) - 1.5 * frame.lab.isna()
    return frame.assign(ill=(risk + random.logistic(size=rows) > 0).astype(int))


def split(frame, *sizes):
    """Give sites a, b, ... these many rows, and the last one the rest."""
    ends = [0, *np.cumsum(sizes), len(frame)]
    return {"abcdefgh"[place]: frame.iloc[ends[place] : ends[place + 1]] for place in range(len(sizes) + 1)}
