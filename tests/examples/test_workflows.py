"""The examples of custom workflows, each held to the answer on the pooled data."""

import json
import runpy
import shutil
import signal
from types import SimpleNamespace

import numpy as np
import pytest
import yaml
from safetensors.numpy import load_file

from tests.builders import ROOT, wait_until
from tests.examples.test_examples import HEART_DATA, run
from tests.local.conftest import new_project, project  # noqa: F401

HOSPITALS = ("cleveland", "hungarian", "switzerland", "va")
HELD = """
import time
from pathlib import Path
from newton import Hospital

class Held(Hospital):
    def answer(self, question, task):
        if task.round in (2, 4):
            Path(f"held-{task.round}").touch()
            while not Path(f"go-{task.round}").exists():
                time.sleep(0.02)
        return super().answer(question, task)
"""


def made_up_hospitals(folder):
    """Files in the UCI's form, with gaps, and with another mix of patients at each hospital."""
    random = np.random.default_rng(0)
    folder.mkdir()
    for number, name in enumerate(HOSPITALS):
        rows = random.normal(number / 4, 1, (60 + 40 * number, 14)).round(2)
        rows[:, 13] = random.random(len(rows)) < 1 / (1 + np.exp(-rows[:, :3].sum(axis=1)))
        cells = np.where(random.random(rows.shape) < 0.01, "?", rows.astype(str))
        (folder / f"processed.{name}.data").write_text("".join(",".join(row) + "\n" for row in cells))


@pytest.mark.parametrize("data", ["made up", "heart"])
def test_newton_matches_statsmodels_on_the_pooled_rows_though_its_aggregator_is_killed(project, data):  # noqa: F811
    import pandas as pd
    from statsmodels.discrete.discrete_model import Logit

    if data == "made up":
        made_up_hospitals(project.folder / "data")
    elif HEART_DATA.exists():
        shutil.copytree(HEART_DATA, project.folder / "data")
    else:
        pytest.skip("needs the UCI Heart Disease files")
    for name in ("newton.py", "federation.yaml"):
        shutil.copy(ROOT / "examples/newton" / name, project.folder)
    (project.folder / "held.py").write_text(HELD)
    launcher = project.start("--workers=1", "--set=learner.entrypoint=held:Held")
    for round in (2, 4):
        wait_until((project.folder / f"held-{round}").exists)
        (aggregator,) = project.processes("aggregator")
        aggregator.send_signal(signal.SIGKILL)
        (project.folder / f"go-{round}").touch()
    project.finish(launcher)
    assert (project.output / "logs/aggregator.log").read_text().count("Resuming after round") == 2

    files = [project.folder / f"data/processed.{name}.data" for name in HOSPITALS]
    pooled = pd.concat(pd.read_csv(file, header=None, na_values="?") for file in files)
    pooled = pooled[[*range(10), 13]].dropna().to_numpy()
    terms = np.column_stack([np.ones(len(pooled)), pooled[:, :-1]])
    expected = Logit(pooled[:, -1] > 0, terms).fit(tol=1e-12, disp=False)
    result = json.loads((project.output / "result.json").read_text())
    assert result["patients"] == len(pooled)
    for name, values in (("coefficients", expected.params), ("standardErrors", expected.bse)):
        print(name, np.abs(np.array(list(result[name].values())) - values).max())
        np.testing.assert_allclose(list(result[name].values()), values, rtol=0, atol=1e-8)
    covariance = load_file(project.output / "result.safetensors")["covariance"]
    np.testing.assert_allclose(covariance, expected.cov_params(), rtol=0, atol=1e-8)


def test_scaffold_finds_the_optimum_that_plain_averaging_misses(tmp_path):
    folder = ROOT / "examples/scaffold"
    _, history = run(folder, tmp_path, "--workers=1")
    assert history[-1]["answer"]["accuracy"] > 0.9

    spec = yaml.safe_load((folder / "federation.yaml").read_text())["spec"]
    config = spec["learner"]["config"]
    digits = runpy.run_path(str(folder / "scaffold.py"))["Digits"]
    sites = [digits(SimpleNamespace(index=n, count=5, seed=spec["seed"], config=config)) for n in range(5)]

    def steepness(model):
        return np.linalg.norm(np.mean([site.gradient(model) for site in sites], axis=0))

    averaged = np.zeros((65, 10))
    for _ in range(config["rounds"]):
        models = [averaged.copy() for _ in sites]
        for site, model in zip(sites, models, strict=True):
            for _ in range(config["steps"]):
                model -= spec["learner"]["learningRate"] * site.gradient(model)
        averaged = np.mean(models, axis=0)
    found = steepness(load_file(tmp_path / "result.safetensors")["model"])
    print(found, steepness(averaged))
    assert found < steepness(averaged) / 20
