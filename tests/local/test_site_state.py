"""What stays on a site: local tensors, optimizer state, its best model, and its place in a round."""

import json
import shutil
import signal

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from safetensors.torch import load_file as load_torch_file

from fedkeel.collaborator.state import SiteState
from tests.builders import ROOT, assert_identical
from tests.torch_learners import network

UNEVEN = [{"name": "a", "config": {"step": 1, "peak": 1}}, {"name": "b", "config": {"step": 3, "peak": 9}}]
TWO = [{"name": "s", "replicas": 2}]


@pytest.fixture
def torch_project(new_project):
    def create(**options):
        project = new_project()
        shutil.copy(ROOT / "tests/torch_learners.py", project.folder)
        return project.write("torch_learners:Small", **{"sites": TWO, **options})

    return create


def test_local_tensors_never_leave_and_each_site_saves_its_own_whole_model(project):
    for rounds in (1, 3):
        project.write(
            config={"size": 10_000}, learner={"localTensors": ["[vw]"]}, sites=UNEVEN, rounds=rounds
        ).play()
    assert list(project.model()) == ["steps"]
    assert max(line["bytesUp"] for line in project.history()) < 2000
    assert [line["sites"]["b"]["evaluate"]["metrics"]["loss"] for line in project.history()] == [9, 6, 3, 0]
    for site, value in (("a", 3), ("b", 9)):
        whole = load_file(project.output / f"sites/{site}/state/last.safetensors")
        assert_identical(whole, {"w": np.full(10_000, value, np.float32), "steps": np.array(3)})


@pytest.mark.parametrize(
    ("learner", "message"),
    [
        ({"localTensors": ["w", "*.norm.*"]}, "'*.norm.*', which matches no tensor; the names are w, steps"),
        ({"localTensors": ["*"]}, "leaves nothing to share"),
        ({"optimizerState": "ContinueLocal"}, "train returned no optimizer_state"),
        ({"optimizerState": "ContinueGlobal"}, "the learner needs initial_optimizer_state()"),
    ],
    ids=str,
)
def test_a_setting_that_the_learner_cannot_honour_fails_the_run(project, learner, message):
    assert message in project.write(learner=learner, sites="a").play("Failed")


@pytest.mark.parametrize(("mode", "expected"), [("ContinueLocal", [2, 6]), ("ContinueGlobal", [4, 4])])
def test_optimizer_state_goes_on_across_a_restart_and_stays_out_of_the_results(
    project, caplog, mode, expected
):
    caplog.set_level("INFO")
    sites = [{"name": "a", "config": {"step": 1}}, {"name": "b", "config": {"step": 3}}]
    options = {"learner": {"optimizerState": mode}, "sites": sites, "aggregation": {"buffers": "Frozen"}}
    for rounds in (1, 3):
        project.write(
            "learners:Summing", rounds=rounds, compression={"download": {"codec": "STC"}}, **options
        ).play()
    seen = [
        [line["sites"][site]["train"]["metrics"]["sum"] for site in "ab"] for line in project.history()[1:]
    ]
    assert [seen[0], seen[2]] == [[0, 0], expected]
    assert sorted(project.model()) == ["steps", "w"]
    assert "a: Joined" in caplog.text
    assert "fetched whole" not in caplog.text


def test_every_sites_best_model_and_the_global_ones_are_scored_everywhere(project):
    sites = [*UNEVEN, {"name": "holdout", "tasks": ["Evaluate"], "config": {"peak": 2}}]
    output = project.write(sites=sites, rounds=3, evaluation={"crossSite": True}).run()
    matrix = json.loads((project.output / "cross-site.json").read_text())
    losses = {
        site: {owner: cell["metrics"]["loss"] for owner, cell in row.items()} for site, row in matrix.items()
    }
    # The global models are 0, 2, 4 and 6. So a trains 1, 3 and 5, and b trains 3, 5 and 7.
    models = {"global:best": 2, "global:last": 6, "a": 1, "b": 7}
    peaks = {"a": 1, "b": 9, "holdout": 2}
    assert losses == {site: {o: abs(w - peak) for o, w in models.items()} for site, peak in peaks.items()}
    assert "cross-site.json" in output


def test_fedbn_with_continuing_optimizers_is_the_same_with_any_number_of_workers(torch_project):
    options = {
        "learner": {"localTensors": ["1.*"], "optimizerState": "ContinueLocal"},
        "evaluation": {"crossSite": True},
    }
    apart, together = torch_project(**options), torch_project(**options)
    apart.run(0, "--workers=2")
    together.run(0, "--workers=1")
    for name in (
        "last.safetensors",
        "cross-site.json",
        *(f"sites/s-{i}/state/last.safetensors" for i in (0, 1)),
    ):
        assert (apart.output / name).read_bytes() == (together.output / name).read_bytes()
    assert [line["train"]["adam"] for line in together.history()[1:]] == [0, 8]
    network().load_state_dict(load_torch_file(together.output / "sites/s-1/state/last.safetensors"))


def test_a_terminated_run_goes_on_from_the_next_batch_to_the_same_tensors(torch_project):
    options = {"learner": {"optimizerState": "ContinueGlobal"}, "sites": "a", "rounds": 3}
    stopped, calm = torch_project(config={"holdAt": 2}, **options), torch_project(**options)
    process = stopped.start()
    stopped.wait_until_held("a")
    process.send_signal(signal.SIGTERM)
    stopped.finish(process, 143)
    stopped.play()
    calm.play()
    assert [(line["train"]["ran"], line["train"]["adam"]) for line in stopped.history()[1:]] == [
        (8, 0),
        (3, 8),
        (8, 16),
    ]
    assert_identical(stopped.model(), calm.model())
    assert not list(stopped.output.glob("sites/a/state/interrupted/*"))


def test_the_optimizer_state_of_local_tensors_stays_on_the_site_too(torch_project):
    project = torch_project(learner={"localTensors": ["1.*"], "optimizerState": "ContinueGlobal"}, sites="a")
    project.play()
    stored = b"".join(file.read_bytes() for file in project.output.glob("store/*/*"))
    assert (b"0.weight/exp_avg" in stored, b"1.weight" in stored) == (True, False)
    assert SiteState(project.output / "sites/a/state").load("optimizer", 2)["1.weight/step"] == 16


def test_an_alias_of_a_local_tensor_reaches_no_stored_file_although_the_initial_model_has_it(project):
    start = {"w": np.ones(3, np.float32), "twin": np.ones(3, np.float32), "steps": np.array(5)}
    save_file(start, project.folder / "start")
    project.write(
        "learners:Tied", learner={"localTensors": ["w"]}, sites=UNEVEN, initialModel={"url": "start"}
    )
    assert "'twin' is 'w'" in project.play()
    assert_identical(project.model(), {"steps": np.array(7)})
    assert load_file(project.output / "sites/b/state/last.safetensors")["twin"][0] == 6
