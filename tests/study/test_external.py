"""Statistics and trees with a site outside the federation, whose site.yaml sets its own limits."""

import json

import pytest

from fedkeel.collaborator.policy import ExternalSitePolicy
from fedkeel.spec.site_file import SiteFile
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.transport.messages import Welcome
from tests.builders import federation
from tests.outside.test_joining import host
from tests.study.data import patients, split

TABLE = "fedkeel.learning.table:build"
TREES = {"type": "BoostedTrees", "trees": {"target": "ill", "maxDepth": 2}}


def run_with_zurich(project, new_hospital, site_file, **options):
    frames = split(patients(400), 200)
    hospital = new_hospital(entrypoint=TABLE, config={"file": "own.csv", "decimal": ","}, **site_file)
    frames["a"].to_csv(project.folder / "a.csv", index=False)
    frames["b"].to_csv(hospital.folder / "own.csv", index=False, sep=";", decimal=",")
    config = {"file": "a.csv", "testFraction": 0.25 if options["workflow"] == TREES else None}
    launcher, invite = host(
        project, entrypoint=TABLE, config={k: v for k, v in config.items() if v}, **options
    )
    hospital.join(invite)
    return hospital, project.finish(launcher), frames


def test_a_site_raises_min_count_and_allows_only_some_columns(project, new_hospital):
    limits = {"minCount": 30, "columns": ["AGE", "ward", "ill"]}
    options = {"workflow": {"type": "Statistics"}, "rounds": None}
    hospital, _, frames = run_with_zurich(project, new_hospital, limits, **options)
    found = json.loads((project.output / "statistics.json").read_text())
    zurich = found["sites"]["zurich"]
    assert zurich["minCount"] == 30
    assert set(zurich["columns"]["age"]["histogram"]["counts"]) <= {None, 0}
    assert zurich["columns"]["age"]["mean"] == pytest.approx(frames["b"].age.mean())
    assert zurich["columns"]["dose"]["mean"] is None
    assert found["columns"]["age"]["count"] == 400
    assert found["columns"]["dose"]["mean"] == pytest.approx(frames["a"].dose.mean())
    assert (
        "The figures of 'dose', 'lab' leave out zurich, where site.yaml does not allow them" in found["notes"]
    )
    assert {entry["task"] for entry in hospital.sent()} == {"shareConfig", "surveyTable", "describeTable"}


def test_a_site_grows_and_scores_trees_on_the_columns_that_it_allows(project, new_hospital):
    limits = {"columns": ["age", "ward", "ill"], "minCount": 5, "allowGradientHistograms": True}
    hospital, shown, _ = run_with_zurich(project, new_hospital, limits, workflow=TREES)
    model = json.loads((project.output / "last.xgboost.json").read_text())
    assert model["learner"]["feature_names"] == ["age", "ward"]
    assert "The trees do not use 'dose', 'lab'" in shown
    assert project.history()[-1]["sites"]["zurich"]["train"]["weight"] == 150
    assert project.history()[-1]["sites"]["zurich"]["evaluate"]["weight"] == 50
    assert [entry["tensors"] for entry in hospital.sent() if entry["task"] == "growTree"] == [
        ["histograms"]
    ] * 4


@pytest.mark.parametrize(
    ("limits", "words"),
    [
        ({"minCount": 5}, "add allowGradientHistograms: true"),
        ({"minCount": 9, "allowGradientHistograms": True}, "at least 9 rows; raise spec.statistics.minCount"),
    ],
)
def test_a_site_with_its_own_min_count_grows_no_trees_unawares(tmp_path, limits, words):
    policy = ExternalSitePolicy(
        SiteFile.model_validate({"name": "z", "entrypoint": TABLE} | limits), tmp_path
    )
    assert words in policy.refusal_reason(
        Welcome(0, 1, 0, {}, SiteSettings.of(federation(workflow=TREES).spec))
    )


@pytest.mark.parametrize(
    ("config", "own", "key"),
    [
        ({"file": "other.csv"}, {}, "file"),
        ({"testFile": "other.csv"}, {"config": {"file": "own.csv"}}, "testFile"),
        ({"testFile": "other.csv"}, {"config": {"testFile": None}}, None),
        ({"rename": {"hiv": "ward"}}, {"columns": ["ward"]}, "rename"),
        ({"rename": {"hiv": "ward"}}, {}, None),
    ],
)
def test_the_federation_cannot_choose_what_a_site_reads(tmp_path, config, own, key):
    policy = ExternalSitePolicy(SiteFile.model_validate({"name": "z", "entrypoint": TABLE} | own), tmp_path)
    reason = policy.refusal_reason(Welcome(0, 1, 0, config, SiteSettings.of(federation(workflow=TREES).spec)))
    assert (reason and reason.partition(",")[0]) == (key and f"the federation's config sets {key}")
