"""A round's work follows the sites that have a task, however many others there are."""

import hashlib
from collections import Counter

import pytest

from fedkeel.protocol.tasks import Kind, Outcome
from fedkeel.rounds.events import Recorded, SiteJoined
from fedkeel.workflows.orders import Orders
from tests.rounds.driver import Run

DRAWN = 5


def sampled_run(sites, **options):
    entries = [{"name": "s", "replicas": sites}]
    return Run(sites=entries, participation={"sampleFraction": DRAWN / sites}, rounds=9, **options).start()


def play_round(run, is_lasting=True):
    """End the open tasks as learners do that have no `evaluate`."""
    for site in run.asked_to("evaluate"):
        run.answer(site, Kind.EVALUATE, Outcome.UNSUPPORTED, lacks_method=is_lasting)
    run.step(run.asked_to("train"))


def by_lottery(sites, salt):
    return sorted(sites, key=lambda site: hashlib.sha256(f"{salt}/{site}".encode()).digest())


@pytest.mark.parametrize("sites", [10, 1000])
def test_orders_reports_and_history_entries_are_those_of_the_drawn_sites(sites, monkeypatch):
    run = sampled_run(sites)
    play_round(run)
    play_round(run)
    counts = Counter()
    make = Orders.make
    monkeypatch.setattr(Orders, "make", lambda *a, **k: counts.update(["orders"]) or make(*a, **k))
    run.on_effect = lambda effect: counts.update([type(effect)])
    run.step(run.asked_to("train"))
    assert counts["orders"] == DRAWN
    assert counts[Recorded] == DRAWN
    assert len(run.machine.busy_sites) == DRAWN
    assert len(run.commit.progress.line.sites) == DRAWN
    assert len(run.commit.progress.previous.sites) == DRAWN


def test_the_history_is_the_same_whether_sites_were_excused_or_asked_again():
    excused = sampled_run(20)
    asked = sampled_run(20)
    for _ in range(3):
        play_round(excused)
        play_round(asked, is_lasting=False)
    assert not excused.asked_to("evaluate")
    assert len(asked.asked_to("evaluate")) == 20
    line = excused.commit.progress.previous
    assert line.to_json() == asked.commit.progress.previous.to_json()
    assert [tasks["evaluate"].outcome for tasks in line.sites.values()] == ["unsupported"] * DRAWN


def test_a_site_that_joins_again_is_asked_to_evaluate_and_its_score_is_recorded():
    run = sampled_run(20)
    play_round(run)
    run.send(SiteJoined("s-7"))
    play_round(run)
    assert run.asked_to("evaluate") == ["s-7"]
    run.step(loss=3)
    assert run.commit.progress.previous.evaluate == {"loss": 3}


def test_an_excused_site_keeps_the_failure_of_all_the_others_from_failing_the_run():
    run = Run(rounds=2, learner={"maxAttempts": 1}).start()
    run.answer("a", Kind.EVALUATE, Outcome.UNSUPPORTED, lacks_method=True)
    for _ in range(3):
        assert run.asked_to("evaluate") == ["b"]
        run.answer("b", Kind.EVALUATE, Outcome.EXCEPTION)
        for site in run.asked_to("train"):
            run.answer(site, Kind.TRAIN)
    assert run.machine.ending.succeeded


def test_the_drawn_sites_and_their_reserves_are_those_of_the_first_release():
    run = sampled_run(100, seed=3, learner={"maxAttempts": 1})
    drawn = by_lottery(run.sites, "3/1/sample")[:DRAWN]
    assert run.asked_to("train") == sorted(drawn)
    for site in drawn:
        run.answer(site, Kind.TRAIN, Outcome.EXCEPTION)
    assert run.asked_to("train") == by_lottery(set(run.sites) - set(drawn), "3/1/reserves")[:1]
