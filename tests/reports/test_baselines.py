"""What a site that trains alone keeps of the manifest, and what it does without."""

import pytest

from fedkeel.protocol.replicas import without_place
from fedkeel.reports.baselines import alone, dropped_settings
from fedkeel.spec.members import members
from tests.builders import federation

FIVE = [{"name": "s", "replicas": 5}]
ADAM = {"name": "Adam", "learningRate": 0.1}


def places(spec):
    return {site: without_place(m.config, m.index, m.count) for site, m in members(spec).items()}


def test_one_site_trains_and_every_site_that_can_score_keeps_its_data():
    sites = [
        {"name": "shard", "replicas": 3, "config": {"x": 1}},
        {"name": "other", "replicas": 2},
        {"name": "holdout", "tasks": ["Evaluate"]},
        {"name": "blind", "tasks": ["Train"]},
    ]
    spec = federation(sites=sites, learner={"config": {"y": 2}}).spec
    scorers = places(spec).keys() - {"blind"}
    for trainer in ("shard-1", "other-0", "blind"):
        derived = alone(spec, trainer)
        tasks = {site: member.entry.tasks for site, member in members(derived).items()}
        assert [site for site in tasks if "Train" in tasks[site]] == [trainer]
        assert {site for site in tasks if "Evaluate" in tasks[site]} == scorers
        assert places(derived).items() <= places(spec).items()


@pytest.mark.parametrize(
    "options",
    [
        {"aggregation": {"method": "Krum", "byzantine": 1, "selected": 2}},
        {"aggregation": {"method": "TrimmedMean", "trimFraction": 0.2}},
        {"participation": {"minResults": 2, "sampleFraction": 0.5, "closeAtFraction": 0.5}},
        {"participation": {"groups": [{"name": "judges", "fraction": 0.4, "tasks": ["Evaluate"]}]}},
        {"privacy": {"mode": "Local", "clipNorm": 1, "noiseMultiplier": 1, "maxEpsilon": 3}},
        {"compression": {"upload": {"codec": "STC"}}},
        {"evaluation": {"crossSite": True, "locallyTuned": True}},
        {"learner": {"localTensors": ["head.*"]}},
    ],
    ids=str,
)
def test_what_only_serves_to_work_together_is_dropped_and_named(options):
    spec = federation(sites=FIVE, **options).spec
    assert alone(spec, "s-3") == alone(federation(sites=FIVE).spec, "s-3")
    assert {path.partition(".")[0] for path in dropped_settings(spec)} == options.keys()


def test_the_recipe_for_training_is_kept():
    spec = federation(
        aggregation={"method": "Custom", "entrypoint": "rules:mine", "optimizer": ADAM, "buffers": "Frozen"},
        evaluation={"patience": 2, "everyRounds": 3, "best": {"metric": "f1"}},
        participation={"deadlineSeconds": 60},
        learner={"learningRate": 0.5, "optimizerState": "ContinueLocal"},
        seed=7,
    ).spec
    assert alone(spec, "b").model_copy(update={"collaborators": spec.collaborators}) == spec
    assert dropped_settings(spec) == []
