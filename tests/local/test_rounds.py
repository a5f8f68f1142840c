"""Participation, evaluation and the initial model, in whole runs."""

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.builders import assert_identical


@pytest.mark.parametrize("participation", [{"deadlineSeconds": 0.1}, {"closeAtFraction": 0.5}], ids=str)
def test_a_straggler_is_aborted_and_its_state_does_not_advance(project, participation):
    sites = [{"name": "a", "config": {"waitsFor": "b"}}, {"name": "b", "config": {"step": 100}}]
    output = project.write("learners:Straggler", sites=sites, participation=participation, rounds=3).run()
    assert project.model()["w"].tolist() == [3, 3, 3]
    outcomes = [line["sites"]["b"]["train"]["outcome"] for line in project.history()[1:]]
    # The last round's line may be finished before the site has said that it aborted.
    assert outcomes in (["aborted"] * 3, ["aborted", "aborted", "late"])
    assert (project.folder / "b-in-3").read_text() == "{}"
    assert "b gave no update in 3 of 3 rounds: the task was late, and the round closed at" in output


def test_sampled_sites_beside_a_holdout_stop_when_patience_runs_out(project):
    sites = [{"name": "s", "replicas": 2, "tasks": ["Train"]}, {"name": "holdout", "tasks": ["Evaluate"]}]
    options = {"participation": {"sampleFraction": 0.5}, "evaluation": {"patience": 2, "everyRounds": 2}}
    output = project.write(config={"peak": 4}, sites=sites, rounds=50, **options).play()
    history = project.history()
    assert [line["evaluate"].get("loss") for line in history] == [4, None, 2, None, 0, None, 2, None, 4]
    assert [sum("train" in tasks for tasks in line["sites"].values()) for line in history] == [0] + [1] * 8
    assert (project.model("best")["steps"], project.model()["steps"]) == (4, 8)
    assert "Stopped after 8 rounds (loss has not improved since round 4)" in output


def test_each_site_scores_the_model_that_it_trained_before_any_codec(project):
    sites = [{"name": "a", "config": {"step": 1}}, {"name": "b", "config": {"step": 5}}]
    options = {"evaluation": {"locallyTuned": True}, "compression": {"upload": {"codec": "SCR"}}}
    output = project.write(sites=sites, rounds=1, **options).run()
    line = project.history()[1]
    assert [tasks["locallyTuned"]["metrics"] for tasks in line["sites"].values()] == [
        {"loss": 1},
        {"loss": 5},
    ]
    assert "locallyTuned: loss 3.000" in output


@pytest.mark.parametrize("entrypoint", ["learners:Counter", "learners:Modelless"])
def test_a_run_starts_from_a_file_beside_the_manifest_and_reads_it_only_once(project, entrypoint):
    start = project.folder / "start.safetensors"
    save_file({"w": np.float32([1, 2, 3]), "steps": np.array(10)}, start)
    options = {"sites": "a", "initialModel": {"url": start.name}}
    project.write(entrypoint, rounds=1, **options).play()
    start.unlink()
    project.write(entrypoint, rounds=2, **options).play()
    assert_identical(project.model(), {"w": np.float32([3, 4, 5]), "steps": np.array(12)})
