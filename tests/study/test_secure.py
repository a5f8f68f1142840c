"""Under secure aggregation, statistics and trees give the overall results of a plain run, and no others."""

import json

import numpy as np
import pytest

from fedkeel.collaborator.handlers import tables
from fedkeel.protocol.tasks import Kind
from tests.reports.conftest import report
from tests.study.data import heart, needs_heart, patients, split

STATISTICS = {"workflow": {"type": "Statistics"}, "rounds": None}
SECURE = {"secureAggregation": {}}


@pytest.fixture
def sent(monkeypatch):
    """The order, the answer and the result of everything that the sites send about their tables."""
    found = []
    send = tables._send

    def record(site, attempt, answer, result):
        found.append((attempt.order, answer, result))
        return send(site, attempt, answer, result)

    monkeypatch.setattr(tables, "_send", record)
    return found


def uneven():
    """Site d is too small. Only a gives `lab`, because b has three values, and only a and b give `ward`."""
    frames = split(patients(303), 100, 100, 100)
    frames["b"] = frames["b"].assign(lab=[1.0] * 3 + [np.nan] * 97)
    frames["c"] = frames["c"].assign(lab=np.nan, ward=None)
    return frames


def described(study, frames, **options):
    study.said = study.write(frames, **STATISTICS | options).play()
    return study.statistics()


def assert_same(found, expected):
    """Only the rounding of floats may differ, because masked sums are added exactly."""
    assert found["rows"] == expected["rows"]
    assert list(found["columns"]) == list(expected["columns"])
    for name, figures in expected["columns"].items():
        rounded = {key: pytest.approx(figures[key], rel=1e-12) for key in ("mean", "std") if figures.get(key)}
        assert found["columns"][name] == figures | rounded


def test_the_overall_figures_are_those_of_a_plain_run_and_only_a_survey_is_not_a_sum(new_study, sent):
    expected = described(new_study(), uneven())
    assert not any("secure aggregation" in note for note in expected["notes"])
    sent.clear()
    study = new_study()
    found = described(study, uneven(), **SECURE)
    assert_same(found, expected)
    assert found["sites"] == {}
    assert {order.kind for order, answer, _ in sent if answer.figures} == {Kind.SURVEY}
    assert "Described 5 columns of 300 rows at 4 sites" in study.said
    assert [note.partition(", which secure")[0] for note in found["notes"][:4]] == [
        "The figures leave out d, for having fewer rows than minCount",
        "The figures of 'lab' leave out 1 site, for having fewer values than minCount",
        "The totals of 'lab' come from only 1 site",
        "The totals of 'ward' come from only 2 sites",
    ]
    page = study.project.folder / "page.html"
    report(study.project.output, "--output", page)
    assert "no figures for single sites" in page.read_text()


@needs_heart
def test_the_four_hospitals(new_study):
    assert_same(described(new_study(), heart(), **SECURE), described(new_study(), heart()))


def test_the_first_sum_chooses_the_sites_and_only_those_are_surveyed(study, sent):
    options = {
        "sites": list("abcd"),
        "participation": {"minResults": 3},
        "secureAggregation": {"minSites": 3},
    }
    found = described(study, split(patients(90), 30, 30), **options)
    assert found["notes"][0] == "The figures leave out d, for not having answered"
    assert [order.kind for order, _, _ in sent[:6]] == [Kind.DESCRIBE] * 3 + [Kind.SURVEY] * 3


def test_the_trees_are_those_of_a_plain_run_and_the_training_loss_is_a_total(new_study, sent):
    plain = new_study()
    plain.grow(uneven(), rounds=2)
    sent.clear()
    secure = new_study()
    said = secure.grow(uneven(), rounds=2, **SECURE)
    models = [json.loads((run.project.output / "last.xgboost.json").read_text()) for run in (plain, secure)]
    assert models[0] == models[1]
    for found, expected in zip(secure.project.history()[1:], plain.project.history()[1:], strict=True):
        assert found["train"] == pytest.approx(expected["train"], rel=1e-12)
    assert not any(result.metrics for _, _, result in sent)
    assert "The totals of 'lab' come from only 1 site" in said
