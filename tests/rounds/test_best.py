"""The best model, where a site's scores go missing."""

import math

import pytest

from fedkeel.protocol.tasks import Kind, Outcome
from fedkeel.status.history import HistoryLine
from fedkeel.workflows.train.best import best_in
from tests.rounds.driver import Run

FAILS = {"outcome": Outcome.EXCEPTION}
DIVERGES = {"metrics": {"loss": math.nan}}
GAPS = {"raises": FAILS, "empty": {"outcome": Outcome.EMPTY}, "no metric": {"metrics": {"other": 1}}}


def play(losses, answers_of_b):
    """Both sites give these losses, but for the models for which b has another answer."""
    run = Run(rounds=len(losses) - 1, learner={"maxAttempts": 1}).start()
    for round, loss in enumerate(losses):
        if round in answers_of_b:
            run.answer("b", Kind.EVALUATE, **answers_of_b[round])
        run.step(loss=loss)
    return run.ranking, " ".join(run.machine.workflow_status().doubts_about_best)


@pytest.mark.parametrize("gap", GAPS.values(), ids=GAPS)
@pytest.mark.parametrize(
    ("losses", "best"), [([9, 8, 7, 6, 5], 4), ([9, 8, 1, 8.5, 9], 2), ([9, 1, 7, 6, 5], 1)]
)
def test_a_site_whose_evaluation_breaks_for_good_is_passed_over(gap, losses, best):
    ranking, warnings = play(losses, dict.fromkeys((2, 3, 4), gap))
    assert ranking.best.round == best
    assert ("chosen without b" in warnings) == (best > 1)


def test_a_site_that_recovers_does_not_hand_the_win_to_a_worse_model():
    ranking, _ = play([9, 8, 1, 7, 6], dict.fromkeys((1, 2, 3), FAILS))
    assert ranking.best.round == 2


def test_a_model_that_diverges_at_one_site_is_not_the_best_and_the_run_says_why():
    ranking, warnings = play([9, 8, 7, 6, 5], dict.fromkeys((2, 3, 4), DIVERGES))
    assert ranking.best.round == 1
    assert "stays that of round 1" in warnings


def test_nor_is_it_if_the_site_then_fails():
    ranking, _ = play([9, 8, 7, 6, 5], {2: DIVERGES, 3: FAILS, 4: FAILS})
    assert ranking.best.round == 1


def test_nor_if_the_site_was_late_for_the_best_model():
    run = Run(rounds=4).start()
    run.step(loss=9)
    run.step("a", loss=8)
    run.pass_deadline()
    for loss in (7, 6, 5):
        run.answer("b", Kind.EVALUATE, **DIVERGES)
        run.step(loss=loss)
    assert run.ranking.best.round == 1


def test_a_site_whose_score_is_always_nan_has_no_say():
    ranking, _ = play([9, 8, 1, 7], dict.fromkeys(range(4), DIVERGES))
    assert ranking.best.round == 2


def test_a_single_failure_on_the_last_model_is_told():
    ranking, warnings = play([9, 8, 7], {2: FAILS})
    assert ranking.best.round == 1
    assert "b failed to score it" in warnings


def test_the_history_gives_the_same_choice():
    run = Run(rounds=4, learner={"maxAttempts": 1}).start()
    history = []
    for round, loss in enumerate([9, 1, 7, 6, 5]):
        if round:
            run.answer("b", Kind.EVALUATE, **FAILS)
        run.step(loss=loss)
        history.append(run.machine.progress.last_finished)
    assert best_in(history, None) == run.ranking.best
    assert run.ranking.best.round == 1


def test_a_history_of_the_first_release_has_nan_in_its_messages_alone():
    def line(round, loss, of_b):
        sites = {"a": {"evaluate": {"outcome": "ok", "weight": 1, "metrics": {"loss": loss}}}}
        sites["b"] = {"evaluate": {"outcome": "ok", "weight": 1, **of_b}}
        return HistoryLine.model_validate({"round": round, "evaluate": {"loss": loss}, "sites": sites})

    diverged = {"message": "metrics left out as NaN or infinite: f1, loss"}
    history = [line(0, 9, {"metrics": {"loss": 9}}), *(line(n, 9 - n, diverged) for n in (1, 2, 3))]
    assert best_in(history, None).round == 0
