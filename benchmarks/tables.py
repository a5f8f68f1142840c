"""Times statistics and boosted trees on four sites, beside XGBoost on the pooled rows.

    python benchmarks/tables.py [--rows 100000 1000000] [--format csv]

fedkeel's time is the whole of `fedkeel run`: starting, reading the files, and writing the results. XGBoost's
is only that of binning and training, with the rows in memory.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import duckdb
import numpy as np
import pandas as pd
import xgboost
from sklearn.metrics import roc_auc_score

from runs import run

SITES = 4
COLUMNS = 50
TREES = {"target": "ill", "maxDepth": 6, "learningRate": 0.1, "bins": 64}
POOLED = {"objective": "binary:logistic", "max_depth": 6, "eta": 0.1, "max_bin": 64}


def made_up(rows: int, seed: int) -> pd.DataFrame:
    """Rows whose class depends on all columns, so that every tree reaches its full depth.

    No value is missing, because XGBoost is at its fastest then.
    """
    random = np.random.default_rng(seed)
    values = random.normal(size=(rows, COLUMNS)).round(3)
    margins = (
        values @ np.linspace(0.05, 0.5, COLUMNS) + np.sin(2 * values[:, 0]) + values[:, 1] * values[:, 2]
    )
    frame = pd.DataFrame(values, columns=[f"x{number}" for number in range(COLUMNS)])
    return frame.assign(ill=(margins + random.logistic(size=rows) > 0).astype(int))


def manifest(folder: str, suffix: str, **spec: object) -> dict:
    sites = [{"name": f"s{n}", "config": {"file": f"{folder}/s{n}.{suffix}"}} for n in range(SITES)]
    return {
        "apiVersion": "fedkeel.io/v1alpha1",
        "kind": "Federation",
        "metadata": {"name": "tables"},
        "spec": {"learner": {"entrypoint": "fedkeel.learning.table:build"}, "collaborators": sites, **spec},
    }


def measure(rows: int, suffix: str, rounds: int) -> dict[str, float]:
    frames = [made_up(rows // SITES, seed) for seed in range(SITES)]
    pooled = pd.concat(frames)
    test = made_up(50_000, SITES)
    test_matrix = xgboost.DMatrix(test.drop(columns="ill"))
    found = {"rows": rows}
    with tempfile.TemporaryDirectory() as folder:
        for number, frame in enumerate(frames):
            getattr(duckdb.from_df(frame), f"write_{suffix}")(f"{folder}/s{number}.{suffix}")

        began = time.perf_counter()
        with run(manifest(folder, suffix, workflow={"type": "Statistics"}), "heart") as output:
            found["statistics s"] = time.perf_counter() - began
            columns = json.loads(Path(output, "statistics.json").read_text())["columns"]
        found["worst error of a std"] = max(
            abs(columns[name]["std"] / pooled[name].std() - 1) for name in pooled
        )

        began = time.perf_counter()
        workflow = {"type": "BoostedTrees", "trees": TREES}
        with run(manifest(folder, suffix, workflow=workflow, rounds=rounds), "heart") as output:
            found["trees s"] = time.perf_counter() - began
            ours = xgboost.Booster(model_file=output / "last.xgboost.json")
            last = json.loads(Path(output, "history.jsonl").read_text().splitlines()[-1])
        found["MB up per site and tree"] = last["bytesUp"] / SITES / 1e6

    features = pooled.drop(columns="ill").astype(np.float32)
    began = time.perf_counter()
    theirs = xgboost.train(POOLED, xgboost.QuantileDMatrix(features, pooled.ill, max_bin=64), rounds)
    found["XGBoost s"] = time.perf_counter() - began
    found["ratio"] = found["trees s"] / found["XGBoost s"]
    found["AUROC"] = roc_auc_score(test.ill, ours.predict(test_matrix))
    found["XGBoost's AUROC"] = roc_auc_score(test.ill, theirs.predict(test_matrix))
    return found


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--format", choices=["csv", "parquet"], default="csv")
    parser.add_argument("--rounds", type=int, default=100)
    arguments = parser.parse_args()
    for rows in arguments.rows:
        figures = measure(rows, arguments.format, arguments.rounds)
        print(", ".join(f"{name}: {value:.4g}" for name, value in figures.items()), flush=True)
