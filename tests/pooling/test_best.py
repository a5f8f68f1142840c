"""A pooled metric picks the best model by its pooled value."""

import json
import math

import numpy as np
import pytest

from fedkeel import metrics
from fedkeel.protocol.tasks import Kind
from fedkeel.spec.evaluation import BestRule
from fedkeel.spec.goals import assumed_goal, goal_of
from fedkeel.workflows.train import best
from tests.pooling.scored import sent
from tests.rounds.driver import Run

LATE = None


def play(models, metric="m", **evaluation):
    """Each model is what sites a, b and c return as `m`. The aggregator restarts after every round."""
    run = Run(sites="abc", rounds=len(models) - 1, evaluation={"best": {"metric": metric}, **evaluation})
    run.start()
    history = []
    for returned in models:
        answers = {site: sent(m=value) for site, value in zip("abc", returned, strict=True) if value}
        for site, report in answers.items():
            run.answer(site, Kind.EVALUATE, pooled=report.pooled, not_finite=report.not_finite)
        run.step(list(answers))
        if LATE in returned:
            run.pass_deadline()
        history.append(run.machine.progress.last_finished)
        if run.machine.ending:
            break
        run.restart()
    assert best.best_in(history, run.spec.evaluation.best) == run.ranking.best
    return run


def site(negative, positive):
    return metrics.auroc([0, 1], [negative, positive])


def only(label, score):
    return metrics.auroc([label], [score])


RIGHT_AT_EACH_SITE = [site(1, 2), site(3, 4), site(5, 6)]
RIGHT_BUT_AT_ONE = [site(1, 8), site(2, 9), site(5, 4)]


@pytest.mark.parametrize("metric", ["m", "m/average_precision"])
def test_the_pooled_value_decides_where_the_mean_of_sites_disagrees(metric):
    run = play([RIGHT_AT_EACH_SITE, RIGHT_BUT_AT_ONE, RIGHT_AT_EACH_SITE], metric)
    assert run.ranking.best.round == 1


def test_patience_follows_the_pooled_value():
    run = play([RIGHT_AT_EACH_SITE, RIGHT_BUT_AT_ONE, *[RIGHT_AT_EACH_SITE] * 5], patience=2)
    assert run.machine.ending.message == "Stopped after 3 rounds (m has not improved since round 1)"


def test_sites_with_one_class_each_leave_no_gaps():
    run = play([[only(0, 2), only(1, score), only(0, 4)] for score in (1, 5, 3)])
    assert (run.ranking.best.round, run.ranking.best.value) == (1, 1)
    assert run.machine.workflow_status().doubts_about_best == []


HARD = site(9, 0)
WORSE = [site(1, 3), site(5, 4)]
BETTER = [site(1, 4), site(2, 5)]


def test_a_model_does_not_win_because_the_hardest_site_was_late():
    assert play([[*BETTER, HARD], [*WORSE, LATE]]).ranking.best.round == 0


def test_a_model_does_not_stay_the_best_because_the_hardest_site_was_late():
    assert play([[*WORSE, LATE], [*BETTER, HARD]]).ranking.best.round == 1


def test_a_total_is_compared_on_the_same_sites():
    totals = [[metrics.total(5)] * 3, [metrics.total(6), metrics.total(6), LATE]]
    assert play(totals).ranking.best.round == 1


def test_with_no_own_value_at_the_common_sites_the_pooled_values_decide():
    run = play([[only(0, 2), only(1, 1), HARD], [only(0, 2), only(1, 3), LATE]])
    assert run.ranking.best.round == 1


def test_a_value_of_one_class_is_compared_on_the_same_sites_too():
    def finding(sick):
        return metrics.confusion([1] * 4, [1] * sick + [0] * (4 - sick), classes=2)

    run = play([[finding(4), finding(4), finding(0)], [finding(3), finding(3), LATE]], "m/recall/1")
    assert run.ranking.best.round == 0


def test_what_is_committed_does_not_grow_with_the_sites_rows():
    many = metrics.auroc(np.arange(1000) % 2, np.arange(1000))
    assert len(json.dumps(play([[many] * 3] * 2).machine.progress.workflow)) < 1000


def test_a_model_with_nan_scores_at_one_site_is_not_the_best():
    diverged = [*BETTER, site(0, math.nan)]
    assert play([[*WORSE, HARD], diverged, diverged, diverged], "m/average_precision").ranking.best.round == 0


@pytest.mark.parametrize("name", ["error_detection", "loss"])
def test_higher_is_better_whatever_the_name(name):
    matrix = metrics.confusion([0, 1], [0, 1], classes=2)
    for part in (site(0, 1), matrix):
        for metric in part.values_named(name):
            assert best.beats({metric: 0.9}, {metric: 0.8}, BestRule(metric=metric), {name: part})


@pytest.mark.parametrize("ending", ["average_precision", "f1/macro", "recall/12"])
def test_the_run_does_not_doubt_the_goal_of_a_derived_value(ending):
    assert assumed_goal(BestRule(metric=f"classes/{ending}")) is None


@pytest.mark.parametrize("name", ["error/f1/1", "loss/dice/macro", "val_mse/recall/0"])
def test_a_plain_metric_that_is_named_like_a_pooled_value_keeps_the_first_releases_goal(name):
    assert goal_of(name, None) == "Minimize"
    assert goal_of(name, None, "confusion") == "Maximize"


def test_a_name_that_misleads_about_a_pooled_value_is_not_said_to_decide():
    assert "(Minimize) unless it is pooled" in assumed_goal(BestRule(metric="error/f1/1"))
