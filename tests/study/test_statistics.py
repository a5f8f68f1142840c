"""`workflow.type: Statistics` gives what pandas gives on the pooled rows, but for what the sites withhold."""

import json

import numpy as np
import pandas as pd
import pytest

from fedkeel.collaborator.tables import SiteTables
from fedkeel.workflows.statistics.figures import shared_edges
from tests.study.data import heart, needs_heart, patients, split


def awkward(rows=600):
    random = np.random.default_rng(1)
    return patients(rows).assign(
        seconds=1.7e9 + random.normal(0, 1e-2, rows),
        nanoseconds=1_700_000_000 * 10**9 + random.integers(0, 10**15, rows),
        tiny=random.normal(0, 1e-30, rows),
        constant=7.0,
        flag=random.random(rows) < 0.2,
    )


def assert_as_pandas(figures, column):
    assert figures["count"] == column.count()
    assert figures["missing"] == column.isna().sum()
    if figures["type"] == "text":
        assert figures["categories"] == column.value_counts().to_dict()
        return
    values = column.dropna().astype(float)
    assert figures["mean"] == pytest.approx(values.mean(), rel=1e-9, abs=0)
    assert figures["std"] == pytest.approx(values.std(), rel=1e-9, abs=0)
    edges = figures["histogram"]["edges"]
    assert figures["histogram"]["counts"] == np.histogram(values.clip(edges[0], edges[-1]), edges)[0].tolist()


@pytest.mark.parametrize(
    ("order", "sizes"), [(None, ()), (None, (1, 2, 0, 300)), ("seconds", (200, 200)), ("ward", (90, 20, 400))]
)
def test_the_figures_are_those_of_the_pooled_rows_however_they_are_split(study, order, sizes):
    pooled = awkward()
    frames = split(pooled.sort_values(order) if order else pooled, *sizes)
    found = study.describe(frames, minCount=1)
    assert list(found["columns"]) == list(pooled)
    assert found["rows"] == len(pooled)
    for name, column in pooled.items():
        assert_as_pandas(found["columns"][name], column)
    largest = max(frames, key=lambda site: len(frames[site]))
    for name in ("age", "lab", "seconds"):
        assert_as_pandas(found["sites"][largest]["columns"][name], frames[largest][name])


def test_with_a_min_count_of_1_the_quantiles_inside_every_sites_range_are_exact(study):
    pooled = awkward().drop(columns=["ward", "flag"])
    found = study.describe(split(pooled, 100, 250), minCount=1)
    for name, column in pooled.items():
        for level in (0.25, 0.5, 0.75):
            value = found["columns"][name]["quantiles"][str(level)]
            assert value == pytest.approx(column.quantile(level), rel=1e-12, abs=0), (name, level)


def test_blurred_quantiles_stay_within_their_stated_error(study):
    pooled = patients(600).sort_values("dose")
    figures = study.describe(split(pooled, 17, 100, 250))["columns"]["dose"]
    assert 0 < figures["quantileError"] < 0.04
    for level, value in figures["quantiles"].items():
        assert abs((pooled.dose < value).mean() - float(level)) <= figures["quantileError"] + 1 / 600


@needs_heart
def test_the_four_hospitals(study):
    frames = heart()
    found = study.describe(frames)
    pooled = pd.concat(frames.values())
    assert found["rows"] == 920
    for name in ("age", "chol", "trestbps", "oldpeak", "num"):
        figures = found["columns"][name]
        assert (figures["count"], figures["missing"]) == (pooled[name].count(), pooled[name].isna().sum())
        assert figures["mean"] == pytest.approx(pooled[name].mean(), rel=1e-9)
        assert figures["std"] == pytest.approx(pooled[name].std(), rel=1e-9)
    assert "The figures of 'ca' leave out hungarian, va, for having fewer values than minCount" in study.said


def counts_in(figures):
    yield figures["count"]
    yield figures["missing"]
    yield from (figures.get("histogram") or {}).get("counts", ())
    yield from (figures.get("categories") or {}).values()


def test_no_small_count_no_extreme_and_no_rare_category_leaves_a_site(study, monkeypatch):
    from fedkeel.collaborator.handlers import tables

    sent = []
    send = tables._send
    monkeypatch.setattr(tables, "_send", lambda *given: sent.append(given[2]) or send(*given))
    pooled = patients(300)
    pooled.loc[0, ["dose", "ward"]] = 987654.321, "leprosy"
    pooled.loc[1, "dose"] = -123456.789
    pooled.loc[2:3, "age"] = np.nan
    frames = split(pooled, 100, 3)
    found = study.describe(frames)

    everything = json.dumps(found) + "".join(answer.figures.to_json() for answer in sent if answer.figures)
    for secret in ("987654", "123456", "leprosy", repr(frames["c"].dose.max())[:12]):
        assert secret not in everything
    for part in (found, *found["sites"].values()):
        counts = {count for figures in part["columns"].values() for count in counts_in(figures)}
        assert not counts & {1, 2, 3, 4}
    for answer in sent:
        for name in ("rows", "counts", "rows counted", "cells", "below"):
            assert not np.isin(answer.sums.get(name, 0), (1, 2, 3, 4)).any()
    assert found["sites"]["a"]["columns"]["age"]["missing"] is None
    assert "missing" in found["sites"]["a"]["columns"]["age"]["withheld"]
    assert found["sites"]["a"]["columns"]["ward"]["withheld"] == ["categories"]
    assert found["sites"]["b"]["rows"] is None
    assert found["sites"]["b"]["columns"]["age"]["mean"] is None
    assert found["columns"]["dose"]["count"] == 297
    assert {"count", "mean", "std"} <= set(found["columns"]["dose"]["withheld"])
    assert found["notes"][0] == "The figures leave out b, for having fewer rows than minCount"


@pytest.mark.parametrize(
    ("names", "min_count"),
    [
        (lambda rows: rows, 1),
        (lambda rows: rows // 6, 5),
        (lambda rows: rows // 20, 5),
        (lambda rows: np.minimum(rows, 299) // 10, 5),
    ],
    ids=["one row each", "six visits each", "few patients at each site", "few at only one site"],
)
def test_identifiers_are_not_named(study, names, min_count):
    pooled = pd.DataFrame({"patient": [f"MRN-{number}" for number in names(np.arange(600))]})
    found = study.describe(split(pooled, 12, 288), minCount=min_count)
    assert "MRN" not in json.dumps(found)
    assert found["columns"]["patient"]["count"] == 600
    assert found["columns"]["patient"]["withheld"] == ["categories"]
    assert "raise spec.statistics.maxCategories" in study.said


def test_unique_identifiers_of_small_sites_are_not_named_and_many_categories_can_be_allowed(study):
    pooled = pd.DataFrame({"patient": [f"MRN-{row}" for row in range(18)], "ward": ["x", "y", "Y"] * 6})
    found = study.describe(split(pooled, 9), minCount=1, maxCategories=100)
    assert found["columns"]["patient"]["categories"] is None
    assert found["columns"]["ward"]["categories"] == {"Y": 6, "x": 6, "y": 6}
    assert "Some categories of 'ward' differ only in letter case" in study.said


def test_a_few_patients_with_many_visits_are_not_named(study):
    visits = np.repeat(np.arange(36), np.resize([8, 1, 1], 36))
    found = study.describe(split(pd.DataFrame({"patient": [f"MRN-{number}" for number in visits]}), 60))
    assert "MRN" not in json.dumps(found)


def test_a_table_that_changes_between_two_questions_fails_the_run(study, monkeypatch):
    rows = iter([50] * 6)
    monkeypatch.setattr(SiteTables, "weight", property(lambda tables: next(rows, 49)))
    said = study.describe(split(patients(100), 50), expect="Failed")
    assert "The table of a changed while it was being used" in said


def test_a_finished_run_says_that_it_lacks_a_site_that_was_added(study):
    study.describe(split(patients(100), 50))
    study.describe(split(patients(100), 30, 30))
    assert "The figures are of other sites than the manifest has now" in study.said


def test_another_order_and_letter_case_change_nothing(new_study):
    frames = split(patients(300), 100, 100)
    expected = new_study().describe(frames)
    frames["a"] = frames["a"].iloc[:, ::-1].rename(columns=lambda name: f" {name.upper()}")
    assert json.dumps(new_study().describe(frames)) == json.dumps(expected)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (
            lambda frame: frame.assign(lab=frame.lab.astype(str).where(frame.lab.notna(), "n.d.")),
            ["column 'lab' is text at b, but numbers at a", "config.missing"],
        ),
        (
            lambda frame: frame.assign(dose=frame.dose.astype(str).str.replace(".", ",")),
            ["column 'dose' is text at b, but numbers at a", "config.decimal"],
        ),
        (lambda frame: frame.assign(ward=3), ["'ward' is text at a, but numbers at b", "config.textColumns"]),
        (lambda frame: frame.rename(columns={"age": "alter"}), ["'age' is absent at b", "config.rename"]),
    ],
)
def test_columns_that_differ_are_named_with_the_site_and_the_setting(study, change, words):
    frames = split(patients(100), 50)
    said = study.describe(frames | {"b": change(frames["b"])}, expect="Failed")
    for word in words:
        assert word in said
    assert "n.d." not in said


def test_only_the_chosen_columns_have_to_agree_and_they_keep_the_manifests_spelling(study):
    frames = split(patients(100), 50)
    frames["b"] = frames["b"].drop(columns="dose").assign(lab=np.nan, ward=None)
    found = study.describe(frames, columns=["Ward", "LAB"])
    assert list(found["columns"]) == ["Ward", "LAB"]
    assert found["columns"]["LAB"]["count"] == frames["a"].lab.count()
    assert found["columns"]["Ward"]["missing"] == 50 + frames["a"].ward.isna().sum()


def test_a_column_that_no_site_has_fails_the_run(study):
    said = study.describe(split(patients(100), 50), expect="Failed", columns=["age", "agee"])
    assert "The column 'agee' is at no site; check the spelling" in said


def test_marks_at_every_site_and_infinities_draw_a_warning(study):
    pooled = pd.DataFrame({"vessels": ["0", "1", "?"] * 20, "ratio": [1.0, 2.0, np.inf] * 20})
    pooled["seen"] = "01/02/2024"
    found = study.describe(split(pooled, 30))
    assert "'vessels' is taken as text, but holds numbers or dates at a, b; list the marks" in study.said
    assert "'seen' is taken as text, but holds numbers or dates at a, b; check config.dateF" in study.said
    assert "'ratio' is partly infinite at a, b" in study.said
    assert found["columns"]["ratio"]["mean"] == 1.5


STANDARDISING = """
import numpy as np
from fedkeel import Result
from frames import Frames

class Mine(Frames):
    def initial_model(self):
        return {"w": np.zeros(1)}

    def train(self, model, task):
        return Result(model=model, metrics={"mean": task.statistics.pop("age")["mean"]})

    def evaluate(self, model, task):
        return Result(metrics={"loss": task.statistics["age"]["std"]})
"""


def test_every_task_gets_the_figures_also_after_a_restart_and_in_a_run_that_only_scores(new_study):
    pooled = patients(100)
    training, scoring = new_study(), new_study()
    for study in (training, scoring):
        (study.project.folder / "mine.py").write_text(STANDARDISING)
    options = {"frames": split(pooled, 30), "entrypoint": "mine:Mine", "statistics": {"columns": ["age"]}}
    training.write(rounds=1, **options).play()
    # The figures stay those that the run began with.
    training.write(rounds=3, **options | {"frames": split(patients(100, seed=1), 30)}).play()
    scoring.write(workflow={"type": "Evaluate"}, **options).play()
    for study in (training, scoring):
        assert study.statistics()["columns"]["age"]["count"] == 100
        for line in study.project.history():
            assert line["evaluate"]["loss"] == pytest.approx(pooled.age.std(), rel=1e-12)
    means = [line["train"]["mean"] for line in training.project.history()[1:]]
    assert means == pytest.approx([pooled.age.mean()] * 3, rel=1e-12)


def test_a_site_that_fails_ends_the_run_unless_the_manifest_allows_it_to_be_missing(new_study):
    frames = split(patients(100), 30, 30)
    options = {"workflow": {"type": "Statistics"}, "sites": ["a", "b", "c", "d"]}
    assert "The totals need every site; d failed" in new_study().write(frames, **options).play("Failed")
    study = new_study()
    said = study.write(frames, participation={"minResults": 2}, **options).play()
    assert "The figures leave out d, for not having answered" in said
    assert study.statistics()["rows"] == 100


def test_a_learner_without_a_table_is_told_so(project):
    said = project.write(workflow={"type": "Statistics"}, learner={"maxAttempts": 1}).play("Failed")
    assert "Counter has no method table(), which this workflow needs" in said


@pytest.mark.parametrize("bins", [2, 7, 256])
@pytest.mark.parametrize(
    ("low", "high"), [(0, 1), (29, 77), (-5, 5), (7, 7), (0, 0), (1.7e18, 1.7e18 + 512), (-3e-30, 1e-300)]
)
def test_edges_ascend_and_cover_the_range(low, high, bins):
    edges = shared_edges(low, high, bins)
    assert len(edges) == bins + 1
    assert (np.diff(edges) > 0).all()
    assert edges[0] <= low
    assert high < edges[-1]
