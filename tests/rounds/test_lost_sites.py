"""Sites that cannot build their learner, lose their state, or miss rounds."""

from fedkeel.protocol.tasks import Kind, Outcome
from fedkeel.rounds.events import SiteJoined
from fedkeel.status.absences import MAX_LISTED, Absences
from fedkeel.status.history import HistoryLine, SiteResult
from tests.rounds.driver import Run

ONE_TRY = {"maxAttempts": 1}


def test_a_site_that_cannot_build_does_not_fail_a_run_in_which_nobody_evaluates():
    run = Run(rounds=1, learner=ONE_TRY).start()
    for _ in range(2):
        run.answer("b", Kind.EVALUATE, Outcome.EXCEPTION)
        run.answer("a", Kind.EVALUATE, Outcome.UNSUPPORTED)
        run.step()
    assert run.machine.ending.succeeded


def test_the_next_site_makes_model_0_if_the_first_cannot():
    run = Run(sites="abc", learner=ONE_TRY)
    run.connect("ac")
    run.answer("a", Kind.INITIALIZE, Outcome.EXCEPTION, message="no data", traceback="in build")
    run.answer("b", Kind.INITIALIZE)
    assert run.machine.progress.line.sites["a"]["initialize"].message == "no data"


def test_a_fault_at_every_site_inside_does_not_wait_for_an_absent_external_one():
    run = Run(sites=["a", "b", {"name": "c", "external": True}], learner=ONE_TRY)
    run.connect("ab")
    for site in "ab":
        run.answer(site, Kind.INITIALIZE, Outcome.EXCEPTION, message="a typo", traceback="in build")
    assert run.machine.ending.message == "a and 1 more failed 1 attempt at making the initial model: a typo"


def test_at_the_deadline_model_0_passes_to_a_site_that_has_built_its_learner():
    run = Run(sites="abc")
    for site in "abc":
        run.send(SiteJoined(site, builds_first=True))
    run.pass_deadline()
    assert run.asked_to("initialize") == ["a"]
    run.answer("c", Kind.CONFIGURE)
    run.pass_deadline()
    assert run.asked_to("initialize") == ["c"]


def with_state(state_in_pods=frozenset()):
    run = Run(state_in_pods, rounds=9).start()
    for site in "ab":
        run.answer(site, Kind.TRAIN, saved_state=True)
    run.step()
    return run


def resumed(run, generation_of_b=None, rounds=9, **options):
    run.restart(rounds=rounds, sites=["a", {"name": "b", "stateGeneration": generation_of_b}], **options)
    return [run.machine.orders_for(site)[0].state_round for site in "ab"]


def test_raising_state_generation_resets_one_site_once():
    run = with_state()
    assert resumed(run, 2) == [1, 0]
    run.answer("b", Kind.TRAIN, saved_state=True)
    run.step()
    assert run.machine.progress.line.state_reset == {"b": "stateGeneration was raised to 2"}
    for generation in (2, None, 2):
        assert resumed(run, generation) == [1, 2]
        run.step()
        assert run.machine.progress.line.state_reset is None


def test_a_reset_before_the_closing_evaluation_is_recorded_too():
    run = with_state()
    resumed(run, 2, rounds=1)
    run.step()
    assert list(run.commit.progress.line.state_reset) == ["b"]


def test_state_that_was_in_a_pod_is_reset_when_the_site_gets_storage():
    run = with_state(state_in_pods={"a", "b"})
    assert resumed(run, state_in_pods={"a", "b"}) == [1, 1]
    assert resumed(run, state_in_pods={"a"}) == [1, 0]


def history(rounds, **outcomes):
    """Each site's outcomes of training start with those that are given."""
    for round in range(rounds):
        results = {site: [*own, *["ok"] * rounds][round] for site, own in outcomes.items()}
        sites = {s: {"train": SiteResult(outcome=o, message=f"why {o}")} for s, o in results.items()}
        yield HistoryLine(round=round + 1, sites=sites)


def test_the_worst_absence_comes_first_with_its_failure_rather_than_its_delay():
    found = Absences(history(40, a=[], b=["late"], c=["exception"] * 3 + ["late"])).worst()
    assert [(str(absence), absence.is_serious) for absence in found] == [
        ("c gave no update in 4 of 40 rounds: why exception", True),
        ("b gave no update in 1 of 40 rounds: why late", False),
    ]


def test_the_list_of_absences_is_bounded():
    found = Absences(history(1, **{f"s{n:02}": ["late"] for n in range(MAX_LISTED + 5)})).worst()
    assert str(found[-1]).startswith("s20 and 4 more missed rounds too")
