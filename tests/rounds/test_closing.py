import json

import pytest

from fedkeel.protocol.tasks import Kind, Outcome
from fedkeel.spec.evaluation import BestRule
from fedkeel.workflows.train.best import beats
from tests.rounds.driver import Run


def trained(sites="abc", trainers=None, **options):
    run = Run(
        sites=sites, rounds=1, learner={"maxAttempts": 1}, evaluation={"crossSite": True}, **options
    ).start()
    for site in run.sites:
        outcome = Outcome.OK if site in (trainers or sites) else Outcome.EXCEPTION
        run.answer(site, Kind.TRAIN, outcome, saved_state=True)
    run.step(loss=1)
    return run


def matrix(run):
    while not run.machine.ending:
        run.step()
    scores = json.loads(run.commit.artefacts["cross-site scores"].text)
    return {site: {owner: cell["outcome"] for owner, cell in row.items()} for site, row in scores.items()}


def test_a_failed_submission_omits_its_model_and_a_failed_score_leaves_its_cell_empty():
    run = trained(trainers="ab")
    run.step()
    run.answer("b", Kind.CROSS, Outcome.EXCEPTION)
    run.step("ac")
    run.step()
    run.answer("a", Kind.SUBMIT, Outcome.EXCEPTION)
    assert not run.machine.progress.is_line_finished
    fine = {"global:best": "ok", "global:last": "ok", "b": "ok"}
    assert matrix(run) == {"a": fine, "b": fine | {"global:best": "exception"}, "c": fine}
    submitted = {
        site: tasks["submitModel"].outcome for site, tasks in run.machine.progress.line.sites.items()
    }
    assert (submitted, run.machine.ending.succeeded) == ({"a": "exception", "b": "ok", "c": "empty"}, True)


def test_with_a_deadline_an_absent_site_holds_up_no_column():
    run = trained(participation={"deadlineSeconds": 9})
    run.step("ab")
    run.pass_deadline("ab")
    assert run.asked_to("crossSite") == ["a", "b"]
    assert matrix(run)["c"] == dict.fromkeys(("global:best", "global:last", "a", "b"), "late")


def test_a_further_round_drops_the_matrix():
    run = trained()
    matrix(run)
    run.restart(sites="abc", rounds=2, evaluation={"crossSite": True}).step()
    assert run.machine.progress.round == 2
    assert "cross-site scores" not in run.commit.artefacts


@pytest.mark.parametrize(
    ("scores", "best", "rule", "expected"),
    [
        ({}, {}, None, True),
        ({}, {"loss": 1}, None, False),
        ({"loss": 1}, {"loss": 1}, None, False),
        ({"loss": 2, "accuracy": 0.9}, {"loss": 1, "accuracy": 0.8}, None, True),
        ({"f1": 1}, {"f1": 2}, BestRule(metric="f1", goal="Minimize"), True),
    ],
)
def test_a_sites_best_model_follows_the_federations_rule(scores, best, rule, expected):
    assert beats(scores, best, rule, pooled={}) is expected


def saving(**participation):
    run = Run(rounds=1, learner={"localTensors": ["*.norm.*"]}, participation=participation).start()
    while not run.asked_to("saveModel"):
        run.step()
    run.step("a")
    return run


def test_a_site_that_leaves_after_the_last_round_is_passed_over_where_rounds_may_close_early():
    for fraction, has_ended in ((1, False), (0.9, True)):
        run = saving(closeAtFraction=fraction)
        run.connect("a")
        assert bool(run.machine.ending) == has_ended


def test_a_connected_site_gets_ten_deadlines_to_save_its_model():
    run = saving(deadlineSeconds=1)
    for _ in range(10):
        assert run.asked_to("saveModel") == ["b"]
        run.pass_deadline()
    assert run.machine.progress.line.sites["b"]["saveModel"].outcome == "late"


def test_the_most_sites_that_cross_site_allows_can_all_be_absent():
    run = trained(
        sites=[{"name": "s", "replicas": 256}],
        trainers=[f"s-{n}" for n in range(256)],
        participation={"closeAtFraction": 0.999},
    )
    run.connect([])
    run.pass_deadline([])
    assert run.machine.ending.succeeded
