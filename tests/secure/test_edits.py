"""A secure run that is continued after its user has changed the code, the data or the manifest."""

from tests.builders import QUESTIONS
from tests.secure import test_runs
from tests.secure.test_runs import CONTRACTING, OF_FOUR, SECURE

lose = test_runs.lose

OWN_ANSWER = QUESTIONS | SECURE | {"learner": {"entrypoint": "own:Own"}}


def write_answer(project, sums):
    (project.folder / "own.py").write_text(
        f"""
from fedkeel import Result
from learners import Answering

class Own(Answering):
    def answer(self, question, task):
        sums = super().answer(question, task).sums
        return Result(sums={sums})
"""
    )


def test_a_result_that_is_not_sealed_is_made_again_by_corrected_code(project):
    write_answer(project, "sums | {self.site.name: 1}")
    shown = project.write(**OWN_ANSWER).run(1, "--workers=1")
    assert "have every site return the same names and shapes" in shown
    assert "If the cause is in the data, start a new run" in shown
    write_answer(project, "sums")
    project.run(0, "--workers=1")


def test_a_site_that_had_no_data_trains_again_once_it_has_some(project):
    (project.folder / "own.py").write_text(
        """
from dataclasses import replace
from pathlib import Path
from learners import Counter

class Own(Counter):
    def train(self, model, task):
        has_data = self.site.name != "c" or Path("data").exists()
        return replace(super().train(model, task), weight=int(has_data))
"""
    )
    assert "that of c has a weight of 0" in project.write("own:Own", **SECURE).play("Failed")
    (project.folder / "data").touch()
    project.play()


def test_a_run_that_fails_again_on_sealed_results_says_that_no_correction_reaches_them(project):
    write_answer(project, '{"misspelt": 1}')
    assert "sealed before" not in project.write(**OWN_ANSWER).play("Failed")
    write_answer(project, "sums")
    said = project.play("Failed")
    assert "KeyError" in said
    assert "The sites' results of round 1 were sealed before this start" in said


def test_a_run_that_has_committed_its_sealed_round_does_not_warn_of_it(project, lose):
    lose("c", 2)
    project.write(**SECURE).play("Failed")
    lose()
    assert "sealed before" not in project.play()


def test_a_state_that_is_reset_after_the_seal_stays_reset(project, lose):
    lose("c", 3)
    project.write(CONTRACTING, rounds=4, **SECURE).play("Failed")
    lose()
    sites = ["a", {"name": "b", "stateGeneration": 2}, "c"]
    project.write(CONTRACTING, rounds=4, **SECURE | {"sites": sites}).play()
    results = project.history()[4]["sites"]
    assert [results[site]["train"]["metrics"]["count"] for site in "abc"] == [4, 1, 4]


def test_a_crash_after_a_reset_keeps_the_state_that_was_saved_since(project, lose):
    project.write(CONTRACTING, rounds=2, **SECURE).play()
    sites = ["a", {"name": "b", "stateGeneration": 2}, "c"]
    lose("c", 3)
    project.write(CONTRACTING, rounds=4, **SECURE | {"sites": sites}).play("Failed")
    lose()
    project.play()
    assert project.history()[4]["sites"]["b"]["train"]["metrics"] == {"count": 2}


def test_a_site_that_is_added_to_a_custom_workflow_is_not_said_to_be_in_the_totals(project):
    project.write(**QUESTIONS | SECURE | {"rounds": 1}).play("Failed")
    said = project.write(**QUESTIONS | SECURE | {"sites": "abcd"}).play()
    assert "the totals are with d" not in said
    assert "The totals leave out d" in said


def test_a_failed_answer_does_not_suggest_a_setting_that_min_sites_overrules(project):
    said = project.write(**QUESTIONS | SECURE | {"config": {"sitsOut": {"c": [1]}}}).play("Failed")
    assert "The totals need every site; c failed" in said


def test_abandon_round_that_was_removed_too_soon_is_asked_for(project, lose):
    lose("d", 2)
    project.write(CONTRACTING, rounds=3, **OF_FOUR).play("Failed")
    lose()
    without_d = OF_FOUR | {"sites": "abc"}
    given_up = without_d | {"secureAggregation": {"minSites": 3, "abandonRound": 2}}
    project.write(CONTRACTING, rounds=2, **given_up).play()
    said = project.write(CONTRACTING, rounds=3, **without_d).play("Failed")
    assert "bring back the same sites, or set abandonRound to the round before" in said
    project.write(CONTRACTING, rounds=3, **given_up).play()


def test_the_sites_that_grow_trees_cannot_change_and_the_run_says_so(project):
    trees = {"target": "ill", "maxDepth": 1, "bins": 2}
    options = SECURE | {"workflow": {"type": "BoostedTrees", "trees": trees}}
    project.write("learners:Tabled", rounds=1, **options).play()
    said = project.write("learners:Tabled", rounds=2, **options | {"sites": "abcd"}).play()
    assert "The totals leave out d" in said
    said = project.write("learners:Tabled", rounds=3, **options | {"sites": "abd"}).play("Failed")
    assert "would give c away; bring back the same sites, or start a new run" in said
