"""Whole runs with secure aggregation: their results, the other settings, and the loss of a site."""

import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from fedkeel.collaborator.local_privacy import PolicyRefusal
from fedkeel.collaborator.secure import guard
from tests.builders import QUESTIONS, ROOT, assert_identical
from tests.privacy.gaussian import assert_standard_normal
from tests.privacy.records import RECORD, after, same

SECURE = {"sites": "abc", "secureAggregation": {}}
OF_FOUR = {"sites": "abcd", "secureAggregation": {"minSites": 3}, "learner": {"maxAttempts": 1}}
CONTRACTING = "learners:Contracting"


@pytest.fixture
def lose(monkeypatch):
    """Makes a site fail to upload in a round, once its cohort is sealed. With no site, all upload again."""
    upload = guard.upload

    def lose(name=None, round=None):
        def failing(site, promises, attempt):
            if (promises.site, attempt.order.round) == (name, round):
                raise PolicyRefusal("it is lost")
            return upload(site, promises, attempt)

        monkeypatch.setattr(guard, "upload", failing)

    return lose


def outcomes(line, task="train"):
    return {site: tasks[task]["outcome"] for site, tasks in line["sites"].items() if task in tasks}


def played(project, *arguments, **options):
    project.write(*arguments, **options).play()
    return project


def test_the_model_is_a_plain_runs_within_the_bound_and_the_same_every_time(new_project):
    plain = played(new_project(), CONTRACTING, sites="abc", rounds=6)
    first, second = (played(new_project(), CONTRACTING, rounds=6, **SECURE) for _ in range(2))
    assert_identical(first.model(), second.model())
    # The learner halves the error of each round before.
    assert 0 < np.abs(first.model()["w"] - plain.model()["w"]).max() <= 2 * 3 * 2**-43
    assert first.model()["steps"] == 6
    assert [line["train"] for line in first.history()] == [line["train"] for line in plain.history()]


def test_the_aggregator_and_the_sites_keep_only_the_last_rounds(project):
    played(project, CONTRACTING, rounds=6, **SECURE)
    state = project.output / "sites/a/state"
    assert sorted(int(path.name[:8]) for path in state.glob("held/*")) == [5, 6]
    assert sorted(int(path.name[:8]) for path in state.glob("pledges/*")) == [4, 5, 6]
    assert [path.name for path in (project.output / "store/seals").iterdir()] == ["00000006-0001.json"]


def test_optimizers_local_tensors_download_codecs_and_tuned_scores_work(new_project):
    options = {
        "sites": "abc",
        "rounds": 3,
        "aggregation": {"optimizer": {"name": "Yogi", "learningRate": 0.1}, "buffers": "Frozen"},
        "compression": {"download": {"codec": "Float16"}},
        "evaluation": {"locallyTuned": True},
        "learner": {"optimizerState": "ContinueLocal", "localTensors": ["own"]},
    }
    plain = played(new_project(), "learners:Stateful", **options)
    secure = played(new_project(), "learners:Stateful", secureAggregation={}, **options)
    np.testing.assert_allclose(secure.model()["w"], plain.model()["w"], atol=1e-4)
    assert secure.model()["steps"] == 0
    assert secure.history()[-1]["locallyTuned"] == pytest.approx(
        plain.history()[-1]["locallyTuned"], rel=1e-3
    )


def test_a_round_that_early_stopping_discards_is_never_uploaded(project):
    said = project.write(rounds=9, evaluation={"patience": 1}, **SECURE).play()
    assert "Stopped after 1 round" in said
    assert [path.name[:8] for path in project.output.glob("sites/a/state/pledges/*")] == ["00000001"]


def test_by_default_a_site_that_fails_fails_the_run_before_anything_is_uploaded(project):
    said = project.write(CONTRACTING, {"sitsOut": {"d": [1]}}, **SECURE | {"sites": "abcd"}).play("Failed")
    assert "by default is every site that trains, is 4, and in round 1 at most 3 of 4 sites" in said
    assert list(project.output.glob("sites/*/state/pledges/*")) == []


def test_with_min_sites_the_cohort_goes_on_without_it(new_project):
    config = {"sitsOut": {"b": [2]}}
    secure = played(new_project(), CONTRACTING, config, rounds=3, **OF_FOUR)
    plain = played(new_project(), CONTRACTING, config, rounds=3, sites="abcd")
    np.testing.assert_allclose(secure.model()["w"], plain.model()["w"], rtol=0, atol=1e-11)
    assert outcomes(secure.history()[2])["b"] == "exception"
    assert "only one has summed the update of b, so the aggregator can estimate that" in secure.play()


def test_a_site_is_left_out_while_the_model_is_one_that_the_others_have_summed_without_it(project):
    (project.folder / "still.py").write_text(
        """
from fedkeel import Result
from learners import Contracting

class Still(Contracting):
    def train(self, model, task):
        trained = super().train(model, task)
        return trained if task.round > 1 else Result(model=model)
"""
    )
    played(project, "still:Still", {"sitsOut": {"d": [1]}}, rounds=3, **OF_FOUR)
    history = project.history()
    assert [outcomes(line)["d"] for line in history[1:]] == ["exception", "late", "ok"]
    assert "bound to a cohort without this one" in history[2]["sites"]["d"]["train"]["message"]
    # The state that d saved for the update that was left out has not counted.
    assert history[3]["sites"]["d"]["train"]["metrics"] == {"count": 1}


def test_an_update_with_no_weight_does_not_make_up_the_cohort(project):
    sites = ["a", "b", {"name": "c", "config": {"weight": 0}}]
    said = project.write(**SECURE | {"sites": sites}).play("Failed")
    assert "it takes 3 updates, and that of c has a weight of 0" in said


def test_a_change_above_max_change_fails_and_is_never_clipped(project):
    said = project.write(config={"step": 5}, sites="abc", secureAggregation={"maxChange": 4}).play("Failed")
    assert "a value of tensor 'w' has changed by more than 4" in said
    assert "raise spec.secureAggregation.maxChange" in said


def test_a_run_that_lost_a_member_after_the_seal_goes_on_when_it_is_back(new_project, lose):
    expected = played(new_project(), CONTRACTING, rounds=3, **OF_FOUR)
    project = new_project().write(CONTRACTING, rounds=3, **OF_FOUR)
    lose("d", 2)
    said = project.play("Failed")
    assert "The cohort of round 2 is sealed, and d failed 1 attempt at uploading" in said
    assert "set spec.secureAggregation.abandonRound to 2" in said
    lose()
    project.play()
    assert_identical(project.model(), expected.model())


@pytest.mark.parametrize("damage", ["the member is removed", "the seal is damaged", "a result is lost"])
def test_giving_up_a_round_keeps_the_model_and_the_state(project, lose, damage):
    lose("d", 2)
    project.write(CONTRACTING, rounds=3, **OF_FOUR).play("Failed")
    lose()
    before = project.model()
    options = OF_FOUR
    if damage == "the member is removed":
        options = OF_FOUR | {"sites": "abc"}
        cause = "the manifest no longer has d"
    elif damage == "the seal is damaged":
        (project.output / "store/seals/00000002-0001.json").write_text("{")
        cause = "seals/00000002-0001.json, is damaged"
    else:
        shutil.rmtree(project.output / "sites/d/state/held")
        cause = "the result of round 2 is missing or damaged"
    assert cause in project.write(CONTRACTING, rounds=3, **options).play("Failed")

    options = options | {"secureAggregation": {"minSites": 3, "abandonRound": 2}}
    said = project.write(CONTRACTING, rounds=2, **options).play()
    assert "exposes the update of the missing site" in said
    assert_identical(project.model(), before)
    assert project.history()[2]["note"] == "The model is unchanged: the round was given up with abandonRound"
    played(project, CONTRACTING, rounds=3, **options)
    assert project.history()[3]["train"] == {"count": 2}


def test_a_fallback_to_the_commit_before_gives_the_same_sum(project, lose):
    lose("c", 3)
    project.write("learners:Unrepeatable", rounds=3, **SECURE).play("Failed")
    lose()
    second = project.model()
    newest = max(project.output.glob("store/models/*"))
    newest.unlink()
    said = project.write("learners:Unrepeatable", rounds=2, **SECURE).play()
    assert "fell back to round 1" in said
    assert_identical(project.model(), second)


def test_central_privacy_clips_at_the_sites_and_adds_noise_at_the_aggregator(new_project):
    sites = [{"name": "a", "config": {"step": 1e9, "weight": 1000}}, "b", "c"]
    privacy = {"mode": "Central", "clipNorm": 4, "noiseMultiplier": 0.001}
    options = SECURE | {"sites": sites, "rounds": 1}
    faint = played(new_project(), config={"size": 4}, privacy=privacy, **options).model()
    assert faint["w"] == pytest.approx([(2 + 1 + 1) / 3] * 4, abs=0.01)
    assert faint["steps"] == 0
    loud = privacy | {"noiseMultiplier": 3}
    noisy = played(new_project(), config={"size": 70_000, "step": 0}, privacy=loud, rounds=1, **SECURE)
    assert_standard_normal(noisy.model()["w"].astype(float) * 3 / (3 * 4))


def test_under_local_privacy_the_noised_changes_are_masked(project):
    privacy = {"mode": "Local", "clipNorm": 4, "noiseMultiplier": 3}
    played(project, config={"size": 70_000, "step": 0}, privacy=privacy, rounds=1, **SECURE)
    assert_standard_normal(project.model()["w"].astype(float) * 3**0.5 / (3 * 4))


def test_under_record_privacy_a_repeated_round_is_charged_once_and_the_first_spent_site_ends_the_run(
    project, lose
):
    shutil.copy(ROOT / "tests/record_learners.py", project.folder)
    sites = [{"name": "a", "config": {"records": 40}}, {"name": "b", "config": {"records": 40}}, "c"]
    privacy = RECORD | {"maxEpsilon": after(2) + 0.01}
    project.write("record_learners:Patients", rounds=9, privacy=privacy, **SECURE | {"sites": sites})
    lose("b", 2)
    project.play("Failed")
    lose()
    said = project.play()
    assert "Stopped after 2 rounds (another would exceed the privacy budget of c, and a round needs 3" in said
    larger = same(after(2, batches=10))
    assert project.history()[-1]["siteEpsilons"] == {"a": larger, "b": larger, "c": same(after(2))}


def test_a_custom_workflow_gets_the_totals_of_a_plain_run(new_project):
    plain = played(new_project(), sites="abc", **QUESTIONS)
    secure = played(new_project(), **QUESTIONS | SECURE)
    for run in (plain, secure):
        assert json.loads((run.output / "result.json").read_text())["large"] == [3, 6, 9]
    points = [load_file(run.output / "result.safetensors")["point"] for run in (plain, secure)]
    np.testing.assert_allclose(*points, rtol=1e-12)


def test_the_sites_of_a_custom_workflow_cannot_change_between_its_questions(project):
    project.write(**QUESTIONS | SECURE | {"sites": "abcd", "rounds": 1}).play("Failed")
    said = project.write(**QUESTIONS | SECURE).play("Failed")
    assert "has answered the earlier questions with other sites" in said
    assert "would give d away; bring back the same sites, or start a new run" in said


@pytest.mark.parametrize(
    ("sums", "problem"),
    [
        ('{"n": 2**62}', "the total of 'n' is too large for int64"),
        ('{"x": 1e308}', "the total of 'x' is too large for float64"),
        ('{"x": float("nan")}', "the sum 'x' holds NaN or infinity"),
        ("{self.site.name: 1}", "the sum 'a' has the shape () at a, but is missing at b"),
    ],
)
def test_sums_that_have_no_total_fail_the_run_with_the_cause(project, sums, problem):
    (project.folder / "odd.py").write_text(
        f"""
from fedkeel import Result
from learners import Answering

class Odd(Answering):
    def answer(self, question, task):
        return Result(sums={sums})
"""
    )
    assert problem in project.write(**QUESTIONS | SECURE | {"learner": {"entrypoint": "odd:Odd"}}).play(
        "Failed"
    )


def test_a_run_that_only_scores_says_that_nothing_is_masked(project):
    said = project.write(workflow={"type": "Evaluate"}, rounds=None, **SECURE).play()
    assert "secureAggregation masks nothing in this run" in said


def test_fresh_replaces_the_seals_and_the_pledges_of_the_run_before(project):
    project.write(rounds=1, **SECURE).play()
    shown = project.write(config={"step": 2}, rounds=1, **SECURE).run(0, "--fresh", "--workers=1")
    assert project.model()["w"].tolist() == [2, 2, 2], shown
