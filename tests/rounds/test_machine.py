from itertools import permutations

import pytest

from fedkeel.protocol.screening import screen
from fedkeel.protocol.tasks import Kind, Order, Outcome, Report, Verdict, task_seed
from fedkeel.rounds.events import Committed, DeadlinePassed, JobDone, Reported, Started
from fedkeel.rounds.machine import IllegalEvent
from tests.rounds.driver import Run


def test_a_run_is_an_initial_model_then_rounds_then_a_closing_evaluation():
    run = Run(sites=["b", "a"])
    seen = []
    while not run.machine.ending:
        seen.append((run.tasks("a"), len(run.tasks("b"))))
        run.step()
    assert seen == [
        ([("initialize", 0)], 0),
        ([("evaluate", 0), ("train", 1)], 2),
        ([("evaluate", 1), ("train", 2)], 2),
        ([("evaluate", 2)], 1),
    ]
    assert run.machine.ending.succeeded


@pytest.mark.parametrize("arrival", list(permutations("abc")), ids="".join)
def test_updates_are_reduced_in_name_order_whatever_their_arrival(arrival):
    run = Run(sites="abc").start()
    for site in arrival:
        run.answer(site, Kind.TRAIN)
        ready = [name for name in "abc" if all(len(run.tasks(s)) == 1 for s in "abc" if s <= name)]
        assert list(run.reduced) == ready


@pytest.mark.parametrize("event", [Started(), JobDone(), Committed()], ids=lambda event: type(event).__name__)
def test_an_event_that_the_state_does_not_allow_is_refused(event):
    with pytest.raises(IllegalEvent, match="cannot happen in the state ASKING"):
        Run().machine.handle(event, 0)


def test_no_deadline_can_pass_while_no_task_is_open():
    run = Run(sites="a").start()
    run.is_held = True
    run.step()
    with pytest.raises(IllegalEvent, match="cannot happen in the state WORKING"):
        run.send(DeadlinePassed())


def test_a_repeat_is_a_duplicate_and_an_older_round_is_late():
    run = Run(rounds=5).start()
    report = run.answer("a", Kind.TRAIN)
    assert run.machine.verdict("a", report) is Verdict.DUPLICATE
    assert run.machine.handle(Reported("a", report), 0) == []
    run.step()
    run.step()
    assert run.machine.verdict("a", report) is Verdict.LATE
    assert run.machine.handle(Reported("a", report), 0) == []


def test_a_failing_site_is_retried_then_excused_for_that_round_only():
    run = Run(learner={"maxAttempts": 2}).start()
    attempts = [
        run.answer("a", Kind.TRAIN, Outcome.EXCEPTION, message="boom").order.attempt for _ in range(2)
    ]
    run.step()
    assert attempts == [1, 2]
    assert run.updates == {"b": 1.0}
    assert run.machine.progress.line.sites["a"]["train"].message == "boom"
    assert ("train", 2) in run.tasks("a")


def test_the_run_fails_and_says_why_when_no_site_can_train():
    run = Run(learner={"maxAttempts": 1}).start()
    for site in "ab":
        run.answer(site, Kind.TRAIN, Outcome.EXCEPTION, message="boom")
    assert (
        run.machine.ending.message
        == "No site succeeded in training in round 1; a and 1 more failed 1 attempt: boom"
    )
    assert not run.machine.ending.succeeded
    assert run.tasks("a") == []


def test_metrics_are_weighted_and_non_finite_ones_left_out():
    run = Run().start()
    run.answer("a", Kind.TRAIN, weight=1, metrics={"loss": 4, "norm": float("nan")})
    run.answer("b", Kind.TRAIN, weight=3, metrics={"loss": 0, "norm": 2})
    run.step()
    assert run.machine.progress.line.train == {"loss": 1, "norm": 2}


@pytest.mark.parametrize(
    ("best", "metric", "round"),
    [
        (None, "accuracy", 1),
        (None, "loss", 0),
        ({"metric": "f1"}, "f1", 1),
        ({"metric": "f1", "goal": "Minimize"}, "f1", 0),
    ],
)
def test_the_best_model_is_the_first_with_the_best_score(best, metric, round):
    run = Run(rounds=3, evaluation={"best": best}).start()
    for value in (0.1, 0.9, 0.9, 0.1):
        run.step(**{metric: value})
    assert (run.ranking.best.metric, run.ranking.best.round) == (metric, round)


@pytest.mark.parametrize(
    "gap", [{"metrics": {"loss": float("inf")}}, {"outcome": Outcome.EXCEPTION}], ids=str
)
def test_a_mean_that_leaves_out_a_site_cannot_make_a_model_the_best(gap):
    run = Run(learner={"maxAttempts": 1}).start()
    for others, b_has_a_gap in ((0.1, True), (5, False), (0.1, True)):
        if b_has_a_gap:
            run.answer("b", Kind.EVALUATE, **gap)
        run.step(loss=others)
    assert run.ranking.best.round == 1


@pytest.mark.parametrize(
    ("metric", "goal"), [("val_RMSE", "Minimize"), ("cross_entropy", "Minimize"), ("answers", "Maximize")]
)
def test_the_goal_follows_from_the_metrics_name(metric, goal):
    run = Run(evaluation={"best": {"metric": metric}}).start()
    run.step(**{metric: 1})
    assert run.ranking.best.goal == goal


def test_work_for_another_number_of_replicas_is_late():
    run = Run(sites=[{"name": "s", "replicas": 1}]).start()
    report = Report(run.machine.orders_for("s-0")[1], Outcome.OK)
    assert run.restart().machine.verdict("s-0", report) is Verdict.COUNTED
    assert run.restart(sites=[{"name": "s", "replicas": 2}]).machine.verdict("s-0", report) is Verdict.LATE


def test_a_machine_built_from_a_commit_asks_for_the_same_work():
    run = Run().start()
    run.answer("a", Kind.TRAIN, saved_state=True)
    run.step()
    before = [run.machine.orders_for(site) for site in "ab"]
    resumed = run.restart().machine
    assert [resumed.orders_for(site) for site in "ab"] == before
    assert [resumed.orders_for(site)[1].state_round for site in "ab"] == [1, 0]


@pytest.mark.parametrize("weight", [-1, float("nan"), float("inf")])
def test_a_bad_weight_is_refused(weight):
    assert screen(Report(Order(Kind.TRAIN, 1), Outcome.OK, weight)).outcome is Outcome.REFUSED


def test_task_seeds_never_change():
    assert task_seed(42, 1, "site-0", Kind.TRAIN) == 1603827795
