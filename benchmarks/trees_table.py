"""Compares boosted trees with XGBoost on the pooled rows, on real data and over five seeds.

    python benchmarks/trees_table.py FOLDER

FOLDER has the four files of the UCI Heart Disease data. The RAND Health Insurance Experiment comes with
statsmodels. Its sites are four ranges of the coinsurance rate, and class 1 saw a doctor.
"""

import sys
import tempfile

import numpy as np
import pandas as pd
import xgboost
from sklearn.metrics import roc_auc_score
from statsmodels.datasets import randhie

from runs import run
from tables import manifest

ROUNDS = 50
TREES = {"target": "ill", "maxDepth": 4, "learningRate": 0.1, "bins": 64}
POOLED = {"objective": "binary:logistic", "max_depth": 4, "eta": 0.1, "max_bin": 64}


def heart(folder: str) -> list[pd.DataFrame]:
    names = [*(f"x{number}" for number in range(13)), "num"]
    files = [f"{folder}/processed.{site}.data" for site in ("cleveland", "hungarian", "switzerland", "va")]
    frames = [pd.read_csv(file, names=names, na_values="?") for file in files]
    return [frame.assign(ill=(frame.pop("num") > 0).astype(int)) for frame in frames]


def insurance() -> list[pd.DataFrame]:
    frame = randhie.load_pandas().data
    frame["ill"] = (frame.pop("mdvis") > 0).astype(int)
    return [part for _, part in frame.groupby(np.digitize(frame.lncoins, [1, 3.5, 4.2]))]


def aurocs(frames: list[pd.DataFrame], seed: int) -> tuple[float, float]:
    """Return the AUROC of our trees and of XGBoost's, on a third of each site's rows."""
    tests = [frame.sample(frac=0.34, random_state=seed) for frame in frames]
    rows = [frame.drop(test.index) for frame, test in zip(frames, tests, strict=True)]
    with tempfile.TemporaryDirectory() as folder:
        for number, frame in enumerate(rows):
            frame.to_csv(f"{folder}/s{number}.csv", index=False)
        spec = {"workflow": {"type": "BoostedTrees", "trees": TREES}, "rounds": ROUNDS}
        with run(manifest(folder, "csv", **spec), "heart", "--workers=1") as output:
            ours = xgboost.Booster(model_file=output / "last.xgboost.json")
    pooled = pd.concat(rows)
    theirs = xgboost.train(POOLED, xgboost.DMatrix(pooled.drop(columns="ill"), pooled.ill), ROUNDS)
    test = pd.concat(tests)
    features = xgboost.DMatrix(test.drop(columns="ill"))
    return roc_auc_score(test.ill, ours.predict(features)), roc_auc_score(test.ill, theirs.predict(features))


if __name__ == "__main__":
    print(
        "| Data | Rows | fedkeel | XGBoost, pooled | Largest difference in one seed |\n|---|---|---|---|---|"
    )
    for name, frames in (("Heart disease", heart(sys.argv[1])), ("RAND health insurance", insurance())):
        found = np.array([aurocs(frames, seed) for seed in range(5)])
        ours, theirs = (f"{column.mean():.4f} ± {column.std(ddof=1):.4f}" for column in found.T)
        largest = np.abs(np.diff(found)).max()
        print(f"| {name} | {sum(map(len, frames)):,} | {ours} | {theirs} | {largest:.4f} |", flush=True)
