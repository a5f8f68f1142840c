"""`workflow.type: Evaluate`, with the real aggregator and sites."""

import numpy as np
from safetensors.numpy import save_file

from tests.outside.test_joining import host

EVALUATE = {"workflow": {"type": "Evaluate"}, "rounds": None}
SCORER = """
from fedkeel import Learner, Result

class Scorer(Learner):
    def __init__(self, site):
        self.offset = site.config["offset"]

    def evaluate(self, model, task):
        return Result(weight=self.offset, metrics={"loss": model["w"][0] + self.offset})
"""


def test_a_learner_that_only_evaluates_scores_the_initial_model(project):
    (project.folder / "scorer.py").write_text(SCORER)
    save_file({"w": np.float32([10])}, project.folder / "start.safetensors")
    sites = [
        {"name": name, "tasks": ["Evaluate"], "config": {"offset": n}} for name, n in (("a", 1), ("b", 3))
    ]
    project.write("scorer:Scorer", sites=sites, initialModel={"url": "start.safetensors"}, **EVALUATE)
    shown = project.run()
    assert "evaluate: loss 12.50" in shown
    assert "Scored the model at 2 of 2 sites" in shown
    (line,) = project.history()
    assert line["round"] == 0
    assert {site: tasks["evaluate"]["metrics"]["loss"] for site, tasks in line["sites"].items()} == {
        "a": 11,
        "b": 13,
    }
    assert not list(project.output.glob("*.safetensors"))
    assert "Nothing was done this time" in project.run()


def test_a_training_manifest_scores_the_learners_own_model_and_says_what_it_ignores(project):
    options = {"workflow": {"type": "Evaluate"}, "aggregation": {"method": "Median"}}
    said = project.write(config={"peak": 2}, learner={"optimizerState": "ContinueGlobal"}, **options).play()
    assert "Evaluate ignores spec.rounds, spec.aggregation, spec.learner.optimizerState" in said
    (line,) = project.history()
    assert line["evaluate"] == {"loss": 2}
    assert [list(tasks) for tasks in line["sites"].values()] == [["evaluate"], ["evaluate"]]


def test_a_learner_with_no_evaluate_fails_the_run(project):
    assert "the learner has no evaluate(); add it" in project.write("learners:Unscored", **EVALUATE).play(
        "Failed"
    )


def test_a_stored_run_does_not_go_on_as_another_workflow(project):
    project.write().play()
    model = (project.output / "last.safetensors").read_bytes()
    assert 'spec.workflow.type was "Train"' in project.write(**EVALUATE).play("Failed")
    assert (project.output / "last.safetensors").read_bytes() == model


def test_an_external_site_scores_and_misses_no_model(project, new_hospital):
    launcher, invite = host(project, **EVALUATE)
    hospital = new_hospital()
    assert "ask for a copy" not in hospital.join(invite)
    project.finish(launcher)
    assert project.history()[0]["sites"]["zurich"]["evaluate"]["outcome"] == "ok"
