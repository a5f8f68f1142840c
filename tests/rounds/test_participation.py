from collections import Counter

import pytest

from fedkeel.protocol.tasks import Kind, Order, Outcome, Report, Verdict
from tests.rounds.driver import Run

TEN = [{"name": "s", "replicas": 10}]
HOLDOUT = {"name": "z", "tasks": ["Evaluate"]}
ONE_TRY = {"maxAttempts": 1}


def casts(rounds=40, **options):
    run, found = Run(rounds=rounds, **options).start(), []
    for _ in range(rounds):
        found.append((run.asked_to("train"), run.asked_to("evaluate")))
        run.step()
    return found


def outcomes(line, task="train"):
    return {site: tasks[task].outcome for site, tasks in line.sites.items() if task in tasks}


def test_a_site_gets_only_its_own_tasks():
    assert casts(1, sites=[{"name": "a", "tasks": ["Train"]}, "b", HOLDOUT]) == [(["a", "b"], ["b", "z"])]


def test_a_run_in_which_nobody_evaluates_still_ends():
    run = Run(rounds=1, sites=[{"name": "a", "tasks": ["Train"]}]).start()
    run.step()
    assert (run.machine.ending.reason, run.machine.progress.last_finished.round) == ("RoundsCompleted", 1)


def test_sampling_draws_a_fixed_number_of_trainers_evenly_and_by_the_seed():
    options = {"sites": [*TEN, HOLDOUT], "participation": {"sampleFraction": 0.35}}
    found = casts(200, **options)
    assert {(len(train), len(evaluate)) for train, evaluate in found} == {(3, 11)}
    turns = Counter(site for train, _ in found for site in train)
    assert len(turns) == 10
    assert 40 < min(turns.values()) <= max(turns.values()) < 80
    assert found[:5] == casts(5, **options) != casts(5, seed=1, **options)
    assert found[0][0] == ["s-1", "s-2", "s-5"], "a released draw must never change"


def test_groups_are_dealt_anew_each_round_and_the_rest_keep_both_tasks():
    groups = [
        {"name": "testers", "fraction": 0.25, "tasks": ["Evaluate"]},
        {"name": "trainers", "fraction": 0.5, "tasks": ["Train"]},
    ]
    found = casts(sites=[*TEN, HOLDOUT], participation={"groups": groups})
    assert {(len(train), len(evaluate), len({*train, *evaluate})) for train, evaluate in found} == {
        (8, 6, 11)
    }
    assert all("z" in evaluate and "z" not in train for train, evaluate in found)
    assert len({tuple(train) for train, _ in found}) > 15


def test_a_round_closes_at_its_fraction_and_the_rest_are_late():
    run = Run(sites="abcd", participation={"closeAtFraction": 0.6}).start()
    (_, late) = run.machine.orders_for("a")
    run.step("bc")
    assert run.machine.progress.round == 0
    run.step("d")
    assert list(run.updates) == ["b", "c", "d"]
    assert outcomes(run.machine.progress.line) == {"a": "late", "b": "ok", "c": "ok", "d": "ok"}
    assert run.machine.verdict("a", Report(late, Outcome.OK)) is Verdict.LATE
    assert run.tasks("a") == [("evaluate", 1), ("train", 2)]


def test_quick_trainers_do_not_cut_off_the_only_site_that_evaluates():
    sites = [*({"name": name, "tasks": ["Train"]} for name in "ab"), HOLDOUT]
    run = Run(sites=sites, participation={"closeAtFraction": 0.5}).start()
    run.step("ab")
    assert run.machine.progress.round == 0
    run.step("z")
    assert run.machine.progress.round == 1


def test_an_excused_site_is_left_out_of_the_fraction():
    run = Run(sites="abcde", learner=ONE_TRY, participation={"closeAtFraction": 0.75}).start()
    for kind in (Kind.EVALUATE, Kind.TRAIN):
        run.answer("a", kind, Outcome.EXCEPTION)
    run.step("bc")
    assert run.machine.progress.round == 0
    run.step("d")
    assert run.machine.progress.round == 1


@pytest.mark.parametrize(
    ("options", "needed"),
    [
        ({"participation": {"minResults": 2}}, 2),
        ({"participation": {"minResults": 3, "closeAtFraction": 0.1}}, 3),
        ({"aggregation": {"method": "Krum", "byzantine": 1}}, 5),
    ],
)
def test_past_the_deadline_a_round_closes_as_soon_as_it_has_enough(options, needed):
    run = Run(sites="abcdef", **options).start()
    run.pass_deadline()
    run.step("abcdef"[: needed - 1])
    assert (run.machine.progress.round, run.machine.overdue_shortfall) == (0, 1)
    run.step("f")
    assert len(run.updates) == needed
    run.step("abcde")
    assert run.machine.progress.round == 1 + ("closeAtFraction" in options.get("participation", {}))


def test_the_deadline_closes_a_round_and_the_closing_evaluation_with_no_further_report():
    run = Run(rounds=1).start()
    for _ in range(2):
        run.step("a")
        run.pass_deadline()
    assert run.machine.ending.succeeded
    assert outcomes(run.machine.progress.line, "evaluate") == {"a": "ok", "b": "late"}


def test_at_the_deadline_a_connected_site_takes_over_the_initial_model_from_an_absent_one():
    run = Run(sites="abc")
    for connected, asked in (("", "a"), ("ac", "a"), ("cb", "b")):
        run.pass_deadline(connected)
        assert run.asked_to("initialize") == [asked]
    run.step()
    assert run.machine.progress.round == 0


def test_the_run_fails_as_soon_as_min_results_is_out_of_reach():
    run = Run(sites="abc", learner=ONE_TRY, participation={"minResults": 3}).start()
    run.answer("b", Kind.TRAIN, Outcome.EXCEPTION, message="boom")
    assert run.machine.ending.message == (
        "minResults is 3, and in round 1 at most 2 of 3 sites can still succeed; b failed 1 attempt: boom"
    )


def test_a_site_that_is_late_for_good_does_not_fix_the_best_model():
    run = Run(rounds=5).start()
    run.step(loss=2)
    run.step("a", loss=1)
    run.pass_deadline()
    assert run.ranking.best.round == 1


def test_every_nth_model_and_the_last_are_scored_and_the_newest_scores_stay_in_view():
    run, scored, shown = Run(rounds=7, evaluation={"everyRounds": 3}).start(), [], []
    for round in range(8):
        scored += [round] * bool(run.asked_to("evaluate"))
        run.step(loss=-round)
        shown.append(run.machine.progress.newest_scores.round)
    assert (scored, shown) == ([0, 3, 6, 7], [0, 0, 0, 3, 3, 3, 6, 7])


@pytest.mark.parametrize(("every", "last"), [(1, 5), (2, 10)])
def test_patience_counts_scores_and_stops_at_the_model_that_used_it_up(every, last):
    run = Run(rounds=99, evaluation={"patience": 2, "everyRounds": every}).start()
    losses = [5, 4, 4, 3, float("nan"), 3]
    while not run.machine.ending:
        run.step(loss=losses[run.machine.progress.round // every])
    progress = run.machine.progress
    assert (progress.round, run.ranking.best.round, progress.is_line_finished) == (last, 3 * every, True)
    assert (
        run.machine.ending.message
        == f"Stopped after {last} rounds (loss has not improved since round {3 * every})"
    )
    ending = run.machine.ending
    assert run.restart().machine.ending == ending


def test_patience_does_not_wait_for_training_that_it_will_drop():
    run = Run(rounds=9, evaluation={"patience": 1}).start()
    run.step(loss=1)
    for site in "ab":
        run.answer(site, Kind.EVALUATE, metrics={"loss": 2})
    assert (run.machine.ending.reason, run.tasks("a")) == ("StoppedEarly", [])


def test_locally_tuned_scores_are_kept_apart_and_their_failure_costs_no_update():
    run = Run(sites=["a", "b", {"name": "c", "tasks": ["Train"]}], evaluation={"locallyTuned": True}).start()
    scoring = Order(Kind.EVALUATE, 1)
    for site, outcome in zip("abc", (Outcome.OK, Outcome.EXCEPTION, Outcome.OK), strict=True):
        run.answer(site, Kind.TRAIN, tuned=Report(scoring, outcome, 1, {"loss": 0.1, "f1": float("nan")}))
    run.step(loss=9)
    progress = run.machine.progress
    assert (progress.line.locally_tuned, run.ranking.best.value) == ({"loss": 0.1}, 9)
    assert outcomes(progress.line, "locallyTuned") == {"a": "ok", "b": "exception"}
    assert len(run.updates) == 3


def test_lowering_rounds_where_nobody_evaluates_ends_the_run():
    sites = [{"name": "a", "tasks": ["Train"]}]
    run = Run(rounds=5, sites=sites).start()
    run.step()
    assert run.restart(rounds=1, sites=sites).machine.ending.reason == "RoundsCompleted"


def test_sites_with_no_data_do_not_close_a_round():
    run = Run(sites="abcd", participation={"closeAtFraction": 0.5}).start()
    for site in "ab":
        run.answer(site, Kind.EVALUATE, weight=0)
        run.answer(site, Kind.TRAIN, weight=0)
    assert run.machine.progress.round == 0
    run.step("d")
    assert run.updates == {"d": 1}


def test_reserves_stand_in_for_drawn_sites_that_fail_until_none_is_left():
    run, tried = Run(sites="abc", learner=ONE_TRY, participation={"sampleFraction": 0.4}).start(), []
    while not run.machine.ending:
        (site,) = run.asked_to("train")
        tried.append(site)
        run.answer(site, Kind.TRAIN, Outcome.EXCEPTION)
    assert (sorted(tried), run.machine.ending.reason) == (["a", "b", "c"], "NoResults")


@pytest.mark.parametrize("seed", range(6))
def test_a_present_reserve_stands_in_for_an_absent_site_and_reducing_stays_in_name_order(seed):
    participation = {"sampleFraction": 0.4, "minResults": 2}
    run = Run(sites="abcde", seed=seed, participation=participation).start()
    first, absent = run.asked_to("train")
    run.step([first])
    run.pass_deadline()
    assert run.asked_to("train") == [absent]
    reserve = min(set(run.sites) - {first, absent})
    run.pass_deadline([first, reserve])
    run.step([reserve])
    assert list(run.updates) == sorted([first, reserve])


def test_a_lone_tester_that_fails_does_not_fail_the_run():
    groups = [{"name": t.lower(), "fraction": 0.5, "tasks": [t]} for t in ("Train", "Evaluate")]
    run = Run(learner=ONE_TRY, participation={"groups": groups}).start()
    run.answer(*run.asked_to("evaluate"), Kind.EVALUATE, Outcome.EXCEPTION)
    run.step()
    assert (run.machine.ending, run.machine.progress.round) == (None, 1)


def test_a_trained_run_waits_past_the_deadline_for_a_slow_holdout_but_not_for_an_absent_one():
    run = Run(rounds=1, sites=[{"name": "a", "tasks": ["Train"]}, HOLDOUT]).start()
    run.step()
    run.pass_deadline("az")
    assert run.machine.ending is None
    run.pass_deadline("a")
    assert run.machine.ending.succeeded


def test_a_round_that_krum_has_lost_closes_at_its_deadline():
    run = Run(sites="abcde", learner=ONE_TRY, aggregation={"method": "Krum", "byzantine": 1}).start()
    run.answer("a", Kind.TRAIN, Outcome.EXCEPTION)
    run.step("abcd")
    run.pass_deadline("abcd")
    assert run.machine.progress.round == 1


def test_models_are_compared_on_the_sites_that_scored_both():
    run = Run(rounds=5).start()
    run.step("a", loss=1)
    run.pass_deadline()
    run.step("b", loss=9)
    run.step("a", loss=0.5)
    assert (run.ranking.best.round, run.ranking.best.value) == (1, 4.75)


def test_patience_lasts_while_the_sites_that_can_still_score_see_an_improvement():
    run = Run(rounds=99, learner=ONE_TRY, evaluation={"patience": 2}).start()
    run.step(loss=9)
    for loss in (8, 7, 6, 6, 6):
        run.answer("b", Kind.EVALUATE, metrics={"loss": float("nan")})
        run.step(loss=loss)
    assert run.machine.ending.message == (
        "Stopped after 5 rounds (loss has stopped improving; sites have failed to score since round 0)"
    )


@pytest.mark.parametrize(("loss", "reason"), [(2, "StoppedEarly"), (0, "NoResults")])
def test_training_that_patience_may_drop_cannot_fail_the_run_first(loss, reason):
    sites = [{"name": "a", "tasks": ["Train"]}, HOLDOUT]
    run = Run(rounds=9, sites=sites, learner=ONE_TRY, evaluation={"patience": 1}).start()
    run.step(loss=1)
    run.answer("a", Kind.TRAIN, Outcome.EXCEPTION)
    run.step(loss=loss)
    assert run.machine.ending.reason == reason


def test_a_closing_score_off_the_grid_spends_no_patience():
    run = Run(rounds=3, evaluation={"everyRounds": 2}).start()
    for _ in range(4):
        run.step(loss=1)
    assert (run.machine.ending.succeeded, run.ranking.scores_since_best) == (True, 1)


@pytest.mark.parametrize("answer", [{"outcome": Outcome.EXCEPTION}, {"weight": 0}], ids=str)
def test_a_reserve_makes_up_the_number_that_krum_needs(answer):
    options = {"aggregation": {"method": "Krum", "byzantine": 1}, "participation": {"sampleFraction": 0.5}}
    run = Run(sites=TEN, learner=ONE_TRY, **options).start()
    run.answer(run.asked_to("train")[0], Kind.TRAIN, **answer)
    run.step()
    assert len(run.updates) == 5
