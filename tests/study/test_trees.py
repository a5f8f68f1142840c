"""`workflow.type: BoostedTrees` learns what XGBoost learns from the pooled rows, and writes its file."""

import json

import numpy as np
import pandas as pd
import pytest
import xgboost
from sklearn import datasets
from sklearn.metrics import log_loss, roc_auc_score

from fedkeel.tables.names import BadTable
from fedkeel.tables.table import to_table
from fedkeel.trees.plan import Feature, Plan
from fedkeel.trees.rows import Rows
from fedkeel.trees.tree import Tree
from tests.builders import wait_until
from tests.study.data import heart, needs_heart, patients, split

pytestmark = pytest.mark.slow(
    "runtime/fedkeel/trees/*.py",
    "runtime/fedkeel/tables/*.py",
    "runtime/fedkeel/workflows/**/*.py",
    "runtime/fedkeel/pooling/*.py",
    "tests/study/conftest.py",
    "tests/study/data.py",
)
POOLED = {"max_depth": 3, "eta": 0.3, "max_bin": 64, "nthread": 1, "objective": "binary:logistic"}
HELD = """
import itertools, time
from pathlib import Path
from fedkeel.trees.rows import Rows
from frames import Frames as Held

steps = itertools.count(1)
histograms = Rows.histograms

def held(*arguments):
    step = next(steps)
    while step in (8, 17) and not Path(f"go-{step}").exists():
        Path(f"held-{step}").touch()
        time.sleep(0.02)
    return histograms(*arguments)

Rows.histograms = held
"""
"""Holds a site in the middle of a tree, twice."""


def matrix(frame):
    features = frame.drop(columns="ill")
    text = features.select_dtypes(exclude="number").columns
    features = features.astype(dict.fromkeys(text, "category"))
    return xgboost.DMatrix(features, frame.ill, enable_categorical=True)


def test_xgboost_predicts_from_our_file_what_the_sites_predict(study):
    test = patients(400, seed=1)
    study.grow(split(patients(900), 200, 300), split(test, 100, 100), rounds=8)
    booster = study.booster()
    predicted = booster.predict(matrix(test))
    scores = study.project.history()[-1]["evaluate"]
    assert booster.feature_names == ["age", "dose", "lab", "ward"]
    assert booster.num_boosted_rounds() == 8
    assert scores["loss"] == pytest.approx(log_loss(test.ill, predicted), abs=1e-6)
    assert scores["auroc"] == pytest.approx(roc_auc_score(test.ill, predicted), abs=0.002)
    assert scores["auroc"] > 0.75
    # Categories are matched by name, whatever their order in the frame.
    test["ward"] = pd.Categorical(test.ward, ["west", "south", "east", "annex", "north"])
    assert booster.predict(matrix(test)).tolist() == predicted.tolist()


@pytest.mark.parametrize("objective", ["Logistic", "SquaredError"])
def test_every_row_gets_the_same_prediction_at_its_site_and_in_xgboost(study, monkeypatch, objective):
    margins = []
    scores = Rows.scores
    monkeypatch.setattr(Rows, "scores", lambda rows: margins.append(rows.margins.copy()) or scores(rows))
    pooled = patients(900).assign(when=lambda frame: 1.7e9 + 37.0 * frame.age * frame.index)
    pooled["ward"] = pooled.ward.replace({"east": 'Zürich "Ost"', "south": "été"})
    trees = {"objective": objective, "maxDepth": 5, "bins": 256}
    study.grow(split(pooled, 300), {"a": pooled}, trees=trees, rounds=6)
    booster = study.booster()
    codes = pd.Categorical(pooled.ward, json.loads(booster.attr("categories"))["ward"]).codes
    values = pooled.drop(columns="ill").assign(ward=np.where(codes < 0, np.nan, codes)).to_numpy()
    np.testing.assert_allclose(booster.inplace_predict(values, predict_type="margin"), margins[-1], atol=1e-5)


@pytest.mark.parametrize(
    ("objective", "name"), [("Logistic", "binary:logistic"), ("SquaredError", "reg:squarederror")]
)
def test_where_every_value_has_a_bin_the_trees_are_xgboosts_own(study, objective, name):
    pooled = patients(2000).assign(age=lambda frame: frame.age // 10, lab=lambda frame: frame.lab.round())
    pooled = pooled.drop(columns="dose").assign(lab=lambda frame: frame.lab.clip(-4, -2))
    study.grow(split(pooled, 500), trees={"objective": objective}, statistics={"minCount": 1})
    expected = xgboost.train(POOLED | {"objective": name}, matrix(pooled), 5).predict(matrix(pooled))
    np.testing.assert_allclose(study.booster().predict(matrix(pooled)), expected, atol=1e-5)


def test_the_file_does_not_depend_on_how_the_rows_are_split_or_their_columns_ordered(new_study):
    pooled = patients(600).assign(dose=lambda frame: frame.dose.clip(0.1, 10).round(), lab=0)
    pooled["age"] //= 10
    whole, parts = new_study(), new_study()
    whole.grow(split(pooled), statistics={"minCount": 1})
    frames = split(pooled.sort_values("ill"), 150, 150)
    frames["a"] = frames["a"].iloc[:, ::-1].rename(columns=str.upper)
    parts.grow(frames, statistics={"minCount": 1})
    assert parts.booster().save_raw() == whole.booster().save_raw()


def heart_by_hospital():
    return {site: frame.assign(ill=(frame.pop("num") > 0).astype(int)) for site, frame in heart().items()}


def tumours_by_size():
    frame = datasets.load_breast_cancer(as_frame=True).frame.rename(columns={"target": "ill"})
    return split(frame.sort_values("mean radius"), 140, 140, 140)


@pytest.mark.parametrize("load", [pytest.param(heart_by_hospital, marks=needs_heart), tumours_by_size])
def test_on_real_data_the_auroc_is_that_of_pooled_xgboost(new_study, load):
    differences = []
    for seed in range(5):
        tests = {site: frame.sample(frac=0.34, random_state=seed) for site, frame in load().items()}
        frames = {site: frame.drop(tests[site].index) for site, frame in load().items()}
        study = new_study()
        study.grow(frames, rounds=15)
        test = matrix(pd.concat(tests.values()))
        pooled = xgboost.train(POOLED, matrix(pd.concat(frames.values())), 15)
        ours, theirs = (roc_auc_score(test.get_label(), b.predict(test)) for b in (study.booster(), pooled))
        differences.append(ours - theirs)
    assert abs(np.mean(differences)) < 0.01


@pytest.mark.parametrize("scale", [1e-9, 1e12])
def test_regression_works_at_any_scale(study, scale):
    pooled = patients(600)
    pooled["ill"] = scale * (1000 + pooled.age)
    study.grow(split(pooled, 200), split(pooled, 200), trees={"objective": "SquaredError"}, rounds=12)
    errors = study.booster().predict(matrix(pooled)) - pooled.ill
    assert errors.abs().mean() < 0.05 * pooled.ill.std()
    assert study.project.history()[-1]["evaluate"]["mae"] == pytest.approx(errors.abs().mean(), rel=1e-3)


def test_a_rare_value_among_zeros_can_be_split_on(study):
    pooled = pd.DataFrame({"carrier": np.arange(4000) % 200 == 0}).astype(int)
    study.grow(split(pooled.assign(ill=pooled.carrier), 2000), trees={"minChildWeight": 0, "bins": 8})
    assert study.booster().predict(matrix(pd.DataFrame({"carrier": [1], "ill": [1]}))) > 0.5


def test_a_flag_that_every_site_blurs_away_can_be_split_on(study):
    pooled = pd.DataFrame({"carrier": np.arange(600) % 25 == 0}).astype(int)
    study.grow(split(pooled.assign(ill=pooled.carrier), *[100] * 5), trees={"minChildWeight": 0})
    assert study.booster().predict(matrix(pd.DataFrame({"carrier": [1], "ill": [1]}))) > 0.5


def test_outliers_in_the_target_do_not_stop_the_other_rows_from_being_learnt(study):
    pooled = patients(600)[["age"]].assign(odd=lambda frame: (frame.index % 20 == 0).astype(int))
    pooled["ill"] = np.where(pooled.odd, 1e6, pooled.age / 10)
    trees = {"objective": "SquaredError", "learningRate": 1, "l2Penalty": 0}
    study.grow(split(pooled, 300), trees=trees)
    usual = pooled[pooled.odd == 0]
    assert (study.booster().predict(matrix(usual)) - usual.ill).abs().mean() < 0.3


@pytest.mark.parametrize(
    ("form", "trees"),
    [(lambda ill: ill.astype("category"), {}), (lambda ill: ill > 0, {"positive": ["true"]})],
)
def test_a_target_of_categories_or_booleans(study, form, trees):
    pooled = patients(200)
    study.grow(split(pooled.assign(ill=form(pooled.ill)), 100), trees=trees)
    assert roc_auc_score(pooled.ill, study.booster().predict(matrix(pooled))) > 0.8


def test_small_sites_and_unknown_outcomes_are_pointed_out(study):
    pooled = patients(106).assign(ill=lambda frame: np.resize(["yes", "no", "?"], len(frame)))
    said = study.grow(split(pooled, 100, 3), split(pooled, 100, 3), trees={"positive": ["yes"]})
    assert "The trees leave out b, c, for having fewer rows" in said
    assert "The scores leave out b, c, for having fewer test rows" in said
    assert "Several values of 'ill' count as class 0" in said


def test_no_leaf_has_fewer_rows_than_min_count(study):
    pooled = patients(600)
    study.grow(split(pooled, 300), trees={"maxDepth": 8, "minChildWeight": 0}, statistics={"minCount": 25})
    leaves = study.booster().predict(matrix(pooled), pred_leaf=True)
    assert min(np.unique(tree, return_counts=True)[1].min() for tree in leaves.T) in range(25, 30)


def test_it_stops_early_and_keeps_the_trees_up_to_the_best(study):
    tests = split(patients(200, seed=1), 100)
    options = {"trees": {"maxDepth": 6, "learningRate": 0.5}, "evaluation": {"patience": 3}, "rounds": 50}
    said = study.grow(split(patients(300), 100), tests, **options)
    losses = [line["evaluate"]["loss"] for line in study.project.history()[1:]]
    best = int(np.argmin(losses)) + 1
    assert f"Stopped after {best + 3} trees (loss has not improved since round {best})" in said
    assert study.booster("best").num_boosted_rounds() == best
    assert study.booster("last").num_boosted_rounds() == best + 3


def test_a_run_that_is_continued_ends_as_a_long_one_does(new_study):
    frames, tests = split(patients(300), 100), split(patients(100, seed=1), 50)
    long, continued = new_study(), new_study()
    long.grow(frames, tests, rounds=6)
    continued.grow(frames, tests, rounds=2)
    continued.grow(frames, tests, rounds=6)
    for name in ("last", "best"):
        assert continued.booster(name).save_raw() == long.booster(name).save_raw()


def test_a_target_of_words_with_gaps_and_a_column_of_identifiers(new_study):
    pooled = patients(300)
    plain, wordy = new_study(), new_study()
    plain.grow(split(pooled.iloc[10:], 100))
    words = pooled.ill.map({0: "no", 1: "Yes"}).where(pooled.index >= 10)
    frames = split(pooled.assign(ill=words, id=[f"P{row}" for row in pooled.index]), 110)
    said = wordy.grow(frames, trees={"positive": ["yes"]})
    assert wordy.booster().save_raw() == plain.booster().save_raw()
    assert "The rows of its table that have no 'ill' are left out" in said
    assert "values in 'id' that they may identify people, so the trees do not use them" in said
    assert "No site has a test table" in said


def test_a_site_that_only_evaluates_sends_no_histograms(new_study):
    frames, tests = split(patients(300), 100), split(patients(100, seed=1), 50)
    alone, scored = new_study(), new_study()
    alone.grow({"a": frames["a"]})
    scored.grow(frames, tests, sites=["a", {"name": "b", "tasks": ["Evaluate"]}])
    assert scored.booster().save_raw() == alone.booster().save_raw()
    assert list(scored.project.history()[-1]["sites"]["b"]) == ["evaluate"]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"trees": {"target": "age"}}, "'age' has values other than 0 and 1; list those that mean 1"),
        (
            {"trees": {"target": "ward", "objective": "SquaredError"}},
            "'ward' is text, and SquaredError needs",
        ),
        ({"trees": {"target": "z"}}, "The column 'z' is at no site"),
        ({"statistics": {"columns": ["ill"]}}, "The trees have no column to split on"),
        ({"statistics": {"minCount": 500}}, "No site has 500 rows with a value of 'ill'"),
        ({"evaluation": {"patience": 2}}, "no site has a test table; set config.testFile"),
        ({"tests": {"b": patients(50).drop(columns="lab")}}, "'lab' is absent at b's test table"),
        (
            {"tests": {"b": patients(50)}, "evaluation": {"best": {"metric": "auc"}}},
            "scores are: auroc, loss",
        ),
    ],
)
def test_what_cannot_be_learnt_is_refused_with_the_fix(study, options, words):
    assert words in study.grow(split(patients(100), 50), expect="Failed", **options)


def test_names_that_xgboost_refuses_are_changed_with_a_warning(study):
    said = study.grow(split(patients(100).rename(columns={"lab": "Hämoglobin [g/dl]"}), 50))
    assert "Hämoglobin (g/dl)" in study.booster().feature_names
    assert "its file calls 'Hämoglobin [g/dl]' 'Hämoglobin (g/dl)'" in said


@pytest.mark.parametrize(
    ("features", "slots"), [([1, -1, -1], 3), ([0, -1], 3), ([-1, 0, -1], 3), ([0, -1, -1], 2), ([-2], 3)]
)
def test_a_site_runs_no_kernel_on_a_tree_that_does_not_fit(features, slots):
    plan = Plan(
        objective="Logistic", base_score=0.5, unit=1, features=[Feature(key="x", name="x", place=0, cuts=[1])]
    )
    rows = Rows(to_table({"x": [0, 2]}, "table()", bool), np.zeros(2), plan)
    tree = Tree(np.array(features, np.int16), np.ones((len(features), slots), bool), np.zeros(len(features)))
    with pytest.raises(BadTable, match="does not fit"):
        rows.histograms(tree, np.array([0]))


def test_killing_the_aggregator_and_a_site_changes_nothing(new_study):
    frames, tests = split(patients(300), 100), split(patients(100, seed=1), 50)
    calm, troubled = new_study(), new_study()
    calm.grow(frames, tests, rounds=40)
    project = troubled.project
    workflow = {"type": "BoostedTrees", "trees": {"target": "ill", "maxDepth": 3}}
    troubled.write(frames, tests, entrypoint="held:Held", workflow=workflow, rounds=40)
    (project.folder / "held.py").write_text(HELD)
    launcher = project.start()
    for step, victim in ((8, "aggregator"), (17, "collaborator")):
        wait_until((project.folder / f"held-{step}").exists)
        for process in project.processes(victim):
            process.kill()
        (project.folder / f"go-{step}").touch()
    project.finish(launcher)
    assert "Resuming after round 2" in (project.output / "logs/aggregator.log").read_text()
    for name in ("last", "best"):
        assert troubled.booster(name).save_raw() == calm.booster(name).save_raw()
