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


PICKY = """
from learners import Counter, Result

class Picky(Counter):
    def evaluate(self, model, task):
        config = self.site.config
        return Result(weight=config["weight"], metrics={"loss": float(config["loss"])})
"""


def picky(project, **configs):
    (project.folder / "picky.py").write_text(PICKY)
    sites = [{"name": name, "config": {"weight": w, "loss": loss}} for name, (w, loss) in configs.items()]
    return project.write("picky:Picky", sites=sites, **EVALUATE)


def test_an_answer_without_weight_or_finite_metric_is_no_score(project):
    said = picky(project, a=(0, 1), b=(1, "nan"), c=(1, 3)).play()
    assert "Scored the model at 1 of 3 sites" in said
    assert "a gave no score: evaluate() returned a weight of 0" in said
    assert "b gave no score: evaluate() returned no finite metric" in said


def test_the_run_fails_if_no_answer_is_a_score(project):
    assert "No site scored the model: evaluate() returned a weight of 0" in picky(project, a=(0, 1)).play(
        "Failed"
    )


def test_a_rule_that_the_workflow_ignores_is_not_imported(project):
    project.write(aggregation={"method": "Custom", "entrypoint": "missing:rule"}, **EVALUATE).play()
    assert project.history()[0]["evaluate"]
