"""The heart study, run as its page has it. Without the real files, made-up ones of the same form serve."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
from safetensors.numpy import load_file
from sklearn.metrics import log_loss, roc_auc_score

from fedkeel import Site
from fedkeel.learning import table
from fedkeel.spec.loader import load_federation
from fedkeel.spec.members import members
from tests.examples.test_workflows import made_up_hospitals
from tests.manual.pages import blocks, run, script, text
from tests.study.data import HEART, HEART_COLUMNS, HOSPITALS
from tests.study.test_secure import assert_same


def last_scores(output):
    return json.loads((output / "history.jsonl").read_text().splitlines()[-1])["evaluate"]


def held_back_rows(manifest):
    frames = []
    for name, member in members(load_federation(manifest).spec).items():
        config = member.config | {"testFraction": 0.34}
        frames.append(pd.DataFrame(table.build(Site(name=name, config=config)).test_table()))
    return pd.concat(frames)


@pytest.mark.timeout(900)
@pytest.mark.slow(
    "docs/study.md",
    "runtime/fedkeel/trees/*.py",
    "runtime/fedkeel/tables/*.py",
    "runtime/fedkeel/workflows/**/*.py",
    "runtime/fedkeel/learning/table*.py",
    "runtime/fedkeel/masking/*.py",
    "runtime/fedkeel/reports/*",
)
def test_the_heart_study_gives_the_answers_of_the_pooled_rows(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if HEART.exists():
        shutil.copytree(HEART, tmp_path / "data")
    else:
        made_up_hospitals(tmp_path / "data")
    for name, content in re.findall(r"`(\S+)`:\n\n```\w+\n(.*?)```", text("docs/study.md"), re.DOTALL):
        (tmp_path / name).write_text(content)
    # One seed takes a fifth of the time, and with one worker the trees' loops are compiled only once a run.
    commands = script("docs/study.md").replace("--seeds 0-4", "--seeds 0 --workers 1")
    shown = run(commands, tmp_path)

    files = [f"data/processed.{site}.data" for site in HOSPITALS]
    pooled = pd.concat(pd.read_csv(file, names=HEART_COLUMNS, na_values="?") for file in files)
    age = json.loads((tmp_path / "runs/statistics/statistics.json").read_text())["columns"]["age"]
    assert age["count"] == pooled.age.count()
    assert age["std"] == pytest.approx(pooled.age.std(), rel=1e-9)

    test = held_back_rows(tmp_path / "heart.yaml")
    known = test.dropna(subset="num")
    ill = known.num > 0
    trees = tmp_path / "runs/trees/seed-0"
    (recipe,) = blocks("docs/trees.md", "python")
    names = {"frame": known}
    exec(recipe.replace("runs/trees/best", f"{trees}/last"), names)
    assert last_scores(trees)["loss"] == pytest.approx(log_loss(ill, names["probabilities"]), abs=1e-6)
    assert last_scores(trees)["auroc"] == pytest.approx(roc_auc_score(ill, names["probabilities"]), abs=0.002)

    logistic = tmp_path / "runs/logistic/seed-0"
    exec((tmp_path / "logistic.py").read_text(), names)
    features, _ = names["prepared"](test, json.loads((logistic / "statistics.json").read_text())["columns"])
    logits = np.dot(features, load_file(logistic / "last.safetensors")["weights"])
    assert last_scores(logistic)["auroc"] == pytest.approx(roc_auc_score(test.num > 0, logits), abs=0.002)
    assert last_scores(logistic)["patients"] == len(test)

    plain, secure = (
        json.loads((tmp_path / f"runs/{name}/statistics.json").read_text())
        for name in ("statistics", "secure-statistics")
    )
    assert_same(secure, plain)
    assert secure["sites"] == {}
    secure_auroc = last_scores(tmp_path / "runs/secure-trees")["auroc"]
    assert secure_auroc == pytest.approx(last_scores(trees)["auroc"], abs=0.002)

    for site in HOSPITALS:
        assert f"{site} alone" in shown
        assert site in (tmp_path / "statistics.html").read_text()
        assert f"{site} alone" in (tmp_path / "models.html").read_text()
