"""Whole runs under Record privacy."""

import json
import os
import shutil
import signal

import numpy as np
import pytest
from click.testing import CliRunner

from fedkeel.cli.validate import validate
from fedkeel.protocol.tasks import Kind, Order, Outcome, Report
from fedkeel.reports.charts import epsilon_per_site
from fedkeel.reports.figures import figures_of
from fedkeel.reports.runs import load_run
from fedkeel.transport.chunks import Parcel
from fedkeel.transport.site_transfers import Outgoing
from fedkeel_operator.plugin.status import describe
from tests.builders import ROOT, federation, manifest
from tests.faults.conftest import rig  # noqa: F401
from tests.privacy.records import RECORD, after, same
from tests.rounds.driver import Run

PATIENTS = "record_learners:Patients"
UNEQUAL = [{"name": "large", "config": {"records": 40}}, {"name": "small", "config": {"records": 20}}]


@pytest.fixture
def patients(project):
    shutil.copy(ROOT / "tests/record_learners.py", project.folder)
    return project


def trainers(line):
    return [site for site, tasks in line["sites"].items() if tasks.get("train", {}).get("outcome") == "ok"]


def test_each_site_stops_at_its_own_round_and_the_run_succeeds(patients):
    limit = after(2) + 0.01
    large_rounds = max(rounds for rounds in range(1, 8) if after(rounds, batches=10) <= limit)
    options = {"privacy": RECORD | {"maxEpsilon": limit}, "sites": UNEQUAL, "evaluation": {"everyRounds": 50}}
    said = patients.write(PATIENTS, rounds=20, **options).play()
    assert f"Stopped after {large_rounds} rounds (another would exceed the privacy budget of large" in said
    assert "to hide that, set privacy.sampleRate" in said
    history = patients.history()
    assert list(map(trainers, history[1:])) == [["large", "small"]] * 2 + [["large"]] * (large_rounds - 2)
    for round, line in enumerate(history[1:], 1):
        expected = {"large": same(after(round, batches=10)), "small": same(after(min(round, 2)))}
        assert line["siteEpsilons"] == expected
        assert line["epsilon"] == max(line["siteEpsilons"].values())
        assert line["train"] == {}
        assert {task["weight"] for tasks in line["sites"].values() for task in tasks.values()} == {1}
    assert "accuracy" in history[-1]["evaluate"]

    run = load_run(patients.output)
    curves = {curve.name: curve.y[-1] for curve in epsilon_per_site(run, ["large", "small"]).data}
    assert curves == {"largest": history[-1]["epsilon"], **history[-1]["siteEpsilons"]}
    rows = {row.site: row.value for row in figures_of(run.history[-1]) if row.metric == "epsilon"}
    assert rows == {"": history[-1]["epsilon"], **history[-1]["siteEpsilons"]}

    assert "Stopped after" in patients.write(PATIENTS, rounds=99, **options).play()
    assert patients.history() == history


def test_a_budget_too_small_for_one_round_fails_the_run_and_costs_nothing(patients):
    said = patients.write(PATIENTS, privacy=RECORD | {"maxEpsilon": 0.2}).play("Failed")
    assert "Even one round would exceed the privacy budget of a" in said
    assert patients.history()[-1]["siteEpsilons"] == {"a": 0, "b": 0}


def test_a_learner_that_is_no_torch_learner_is_refused_with_the_fix(project):
    assert "only a TorchLearner does DP-SGD; return one" in project.write(privacy=RECORD).play("Failed")


def test_what_is_computed_from_noisy_gradients_may_travel(patients):
    patients.write(
        PATIENTS,
        privacy=RECORD | {"disclose": ["TrainingMetrics", "ExampleCount"]},
        sites=UNEQUAL,
        learner={"optimizerState": "ContinueGlobal"},
        evaluation={"crossSite": True},
        compression={"upload": {"codec": "STC", "keep": 0.5}},
    ).play()
    last = patients.history()[-1]
    assert {site: tasks["train"]["weight"] for site, tasks in last["sites"].items()} == {
        "large": 40,
        "small": 20,
    }
    assert set(last["train"]) == {"accuracy", "loss"}
    assert json.loads((patients.output / "cross-site.json").read_text())["large"]["small"]["outcome"] == "ok"


def test_a_site_that_loses_its_folder_gets_no_new_budget_from_a_reset(patients):
    privacy = RECORD | {"maxEpsilon": after(3) + 0.01}
    patients.write(PATIENTS, privacy=privacy, sites=["a"], rounds=2).play()
    shutil.rmtree(patients.output / "sites/a/state")
    reset = [{"name": "a", "stateGeneration": 2}]
    said = patients.write(PATIENTS, privacy=privacy, sites=reset, rounds=9).play()
    assert "so the difference is charged" in said
    assert "Stopped after 3 rounds" in said
    assert patients.history()[-1]["epsilon"] == same(after(3))


async def test_epsilon_is_that_of_opacus_across_kills(rig):  # noqa: F811
    """Site a is killed once it has trained, and b while it trains. Later the aggregator is killed."""
    sites = [{"name": "a", "config": {"holdAfter": True}}, "b"]
    plain = {"aggregation": {}, "compression": {}}
    rig.write({"holdAt": 2}, {"entrypoint": PATIENTS}, sites=sites, privacy=RECORD, **plain)
    aggregator = rig.aggregator()
    processes = [rig.site("a"), rig.site("b")]
    await rig.held("a", "b")
    for site, process in zip("ab", processes, strict=True):
        os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        (rig.folder / f"held-{site}").unlink()
    rig.site("a")
    await rig.held("a")
    rig.let_go()
    await rig.status_when(
        lambda status: status.collaborators.sites[0].last_task == "train" and status.epsilon > after(2)
    )
    os.killpg(aggregator.pid, signal.SIGKILL)
    aggregator.wait()
    rig.aggregator()
    rig.site("b")
    status = await rig.status_when(lambda status: status.phase == "Succeeded")
    # Site a has trained for round 2 three times. The training that b did not finish never left it.
    expected = {"a": same(after(5)), "b": same(after(3))}
    assert {site.name: site.epsilon for site in status.collaborators.sites} == expected
    assert rig.history()[-1]["siteEpsilons"] == expected
    assert status.epsilon == rig.history()[-1]["epsilon"] == expected["a"]


async def test_a_late_report_shows_in_the_status_the_metrics_and_the_plugin(stage):
    await stage.start({"w": np.zeros(2)}, privacy=RECORD)
    await stage.status_when(lambda status: status.phase == "Running")
    late = Order(Kind.TRAIN, 7)
    await stage.site("b").client.submit(Report(late, Outcome.EXCEPTION, epsilon=3.0))
    for epsilon in (1.0, 0.5, float("nan")):
        await stage.a.client.submit(Report(late, Outcome.EXCEPTION, epsilon=epsilon))
    scraped = await stage.scrape()
    assert scraped["fedkeel_privacy_epsilon", "test"] == 3
    assert [scraped["fedkeel_site_privacy_epsilon", "test", site] for site in "ab"] == [1, 3]
    status = await stage.status_when(lambda status: status.epsilon == 3)
    found = json.loads(status.to_json()) | {"observedGeneration": 0}
    resource = manifest(privacy=RECORD) | {"status": found}
    resource["metadata"] |= {"namespace": "n", "generation": 1}
    lines = [line.split() for line in describe(resource).splitlines()]
    assert ["Largest", "epsilon:", "3"] in lines
    assert [(line[0], line[-1]) for line in lines[-3:]] == [("SITE", "EPSILON"), ("a", "1"), ("b", "3")]


async def test_an_upload_that_is_refused_still_shows_what_it_cost(stage):
    await stage.start({"w": np.zeros(2)}, privacy=RECORD)
    await stage.a.evaluate(0, loss=1)
    order = await stage.a.order(Kind.TRAIN, 1)
    misshapen = Outgoing(Parcel.of(stage.a.encode(order, {"w": np.zeros(3)})))
    receipt = await stage.a.client.submit(Report(order, Outcome.OK, 1, epsilon=2.0), misshapen)
    assert receipt.refusal
    assert (await stage.scrape())["fedkeel_privacy_epsilon", "test"] == 2


@pytest.mark.parametrize("every_rounds", [1, 5])
def test_a_round_that_too_few_can_afford_is_dropped_and_the_model_before_it_is_scored(every_rounds):
    options = {"participation": {"minResults": 2}, "evaluation": {"everyRounds": every_rounds}}
    run = Run(privacy=RECORD, rounds=9, **options).start()
    run.step(loss=2)
    run.answer("a", Kind.TRAIN, epsilon=2.0)
    run.answer("b", Kind.TRAIN, Outcome.SPENT, epsilon=1.0)
    run.step(loss=1)
    ending = run.machine.ending
    assert (ending.succeeded, ending.reason) == (True, "PrivacyBudgetSpent")
    assert "budget of b, and a round needs 2 sites" in ending.message
    line = run.machine.progress.line
    assert (line.round, line.evaluate, line.site_epsilons) == (1, {"loss": 1}, {"a": 2, "b": 1})
    assert run.restart().machine.ending == ending


def test_a_reserve_site_trains_in_place_of_one_whose_budget_is_spent():
    run = Run(privacy=RECORD, rounds=9, participation={"sampleFraction": 0.5}).start()
    (spent,) = run.asked_to(Kind.TRAIN)
    run.answer(spent, Kind.TRAIN, Outcome.SPENT)
    (other,) = run.asked_to(Kind.TRAIN)
    for _ in range(4):
        run.step()
        assert run.restart().asked_to(Kind.TRAIN) == [other]
    assert any(f"budget of {spent} is spent" in warning for warning in run.machine.workflow_status().warnings)


def test_a_run_without_record_privacy_takes_no_sites_word_for_epsilon():
    run = Run(privacy=RECORD | {"mode": "Central"}).start()
    before = run.machine.workflow_status().epsilon
    run.answer("a", Kind.TRAIN, epsilon=99.0, is_budget_spent=True)
    assert run.machine.workflow_status().epsilon == before
    run.step()
    assert run.asked_to(Kind.TRAIN) == ["a", "b"]


def test_each_pod_gets_a_claim_for_its_account():
    assert federation(privacy=RECORD).spec.site_claim


@pytest.mark.parametrize("rate", [None, 0.1])
def test_validate_says_whether_epsilon_shows_a_sites_size(project, rate):
    project.write(privacy=RECORD | {"maxEpsilon": 8, "sampleRate": rate})
    output = CliRunner().invoke(validate, [str(project.folder / "federation.yaml")]).output
    assert "Each site counts its own epsilon at delta 1e-05, and stops before 8" in output
    assert ("set privacy.sampleRate" in output) == (rate is None)
