"""`fedkeel site` as real processes, with a real gateway and real aggregators."""

import re
import shutil
import urllib.request
from datetime import UTC, datetime

import psutil
import pytest
from prometheus_client.parser import text_string_to_metric_families

from fedkeel.pki.authority import Authority
from fedkeel.pki.keys import new_key
from tests.builders import ROOT, assert_identical, wait_until
from tests.faults.rig import free_port
from tests.standing.offering import ANY_RUN, LOCAL, MEMBERS

ALONE = ["zurich"]
INPUTS = (
    "runtime/fedkeel/standing/**/*.py",
    "runtime/fedkeel/consortium/**/*.py",
    "runtime/fedkeel/collaborator/**/*.py",
)


def wait_for_the_end(member, federation, times=1):
    wait_until(lambda: member.log().count(f"[{federation}] The run's models are in") >= times)


def scrape(port):
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    page = opener.open(f"http://127.0.0.1:{port}/metrics").read().decode()
    samples = [sample for family in text_string_to_metric_families(page) for sample in family.samples]
    return {(sample.name, *sorted(sample.labels.values())): sample.value for sample in samples}


def test_a_run_waits_for_approval_and_is_then_extended_with_nobody_at_the_site(coordinator, new_member):
    zurich = new_member(learner={"settable": ["step"]})
    port = free_port()
    zurich.serve("--metrics-listen", f"127.0.0.1:{port}")
    options = {"sites": ALONE, "learner": {"config": {"step": 3}}}
    coordinator.start("heart", **options)
    coordinator.wait_for("zurich", "heart", "Pending")
    assert not list(zurich.state.glob("runs/*"))

    zurich.approve("heart")
    wait_for_the_end(zurich, "heart")
    assert zurich.model("heart")["w"].tolist() == [6, 6, 6]

    coordinator.start("heart", rounds=3, **options)
    wait_until(lambda: zurich.model("heart")["w"].tolist() == [9, 9, 9])
    assert_identical(zurich.model("heart"), coordinator.model("heart"))
    assert [line["course"]["rounds"] for line in zurich.audit("offered", "heart")] == [2, 3]
    assert len(zurich.audit("decided", "heart")) == 1
    assert [line["round"] for line in zurich.audit("sent", "heart") if line["task"] == "train"] == [1, 2, 3]
    metrics = scrape(port)
    assert metrics["fedkeel_member_connected",] == 1
    assert metrics["fedkeel_member_run_decision", "Approved", "counter", "heart"] == 1
    assert metrics["fedkeel_member_run_round", "heart"] == 3
    assert metrics["fedkeel_member_run_sent_bytes_total", "heart"] == 4 * 20

    wait_until(lambda: "succeeded" in next(zurich.state.glob("runs/*/tally.json")).read_text())
    coordinator.withdraw("heart")
    wait_until(lambda: zurich.audit("withdrawn", "heart"))
    wait_until(lambda: not psutil.Process(zurich.process.pid).children())
    assert scrape(port)["fedkeel_member_run_round", "heart"] == 3
    assert "It has succeeded." in zurich.run("list", "heart")


def test_a_site_works_on_few_runs_at_once_and_stops_one_that_it_declines(coordinator, new_member, tmp_path):
    config = {"gate": str(tmp_path)}
    zurich = new_member(learner={"settable": ["holdAt"], "config": config}, approve=ANY_RUN, maxRuns=1)
    coordinator.start("first", sites=ALONE, learner={"config": {"holdAt": 1}})
    coordinator.start("second", sites=ALONE)
    zurich.serve()
    wait_until((tmp_path / "held-zurich").exists)
    assert not coordinator.wait_for("zurich", "second", "Approved").is_running
    assert "another `fedkeel site serve` is using" in zurich.run("serve", expect=2)

    said = zurich.run("decline", "first", "--reason", "Not this year")
    assert "rule 1 of site.yaml would approve the same run under another name" in said
    assert coordinator.wait_for("zurich", "first", "Declined").reason == "Not this year"
    wait_for_the_end(zurich, "second")
    assert "train" not in [line["task"] for line in zurich.audit("sent", "first")]


@pytest.mark.slow(*INPUTS)
def test_a_site_with_one_place_makes_room_for_a_run_that_comes_first(coordinator, new_member, tmp_path):
    learner = {"settable": ["holdAt"], "config": {"gate": str(tmp_path)}}
    zurich = new_member(learner=learner, approve=ANY_RUN, maxRuns=1)
    basel = new_member("basel", learner=learner, approve=ANY_RUN, maxRuns=2)
    coordinator.start("slow", sites=["basel", "zurich"], learner={"config": {"holdAt": 2}})
    coordinator.start("urgent", sites=["basel", "zurich"])
    zurich.serve()
    basel.serve()
    wait_until((tmp_path / "held-zurich").exists)
    coordinator.runs = dict(reversed(coordinator.runs.items()))
    coordinator.publish()
    wait_for_the_end(zurich, "urgent")
    coordinator.withdraw("urgent")
    (tmp_path / "go").touch()
    wait_for_the_end(zurich, "slow")
    assert zurich.model("slow")["w"].tolist() == [2, 2, 2]


@pytest.mark.slow(*INPUTS)
def test_an_aggregator_that_departs_from_its_offer_gets_nothing(coordinator, new_member):
    zurich = new_member(learner={"settable": ["step"]}, approve=ANY_RUN)
    zurich.serve()
    coordinator.start("config", sites=ALONE, really={"learner": {"config": {"step": 5}}})
    coordinator.start("kind", sites=ALONE, workflow={"type": "Evaluate"}, really={"workflow": None})

    def refusal(federation):
        return next((line for line in zurich.audit("sent", federation) if line["outcome"] == "refused"), None)

    assert "and this site has agreed to" in wait_until(lambda: refusal("config"))["message"]
    assert "training in round 1 is no part of the run" in wait_until(lambda: refusal("kind"))["message"]
    assert [line["task"] for line in zurich.audit("sent") if "tensors" in line] == ["initialize"]


@pytest.mark.slow(*INPUTS, "runtime/fedkeel/privacy/**/*.py")
def test_the_limit_on_epsilon_holds_across_runs_even_if_an_offer_understates_its_rounds(
    coordinator, new_member
):
    # Three updates cost epsilon 4.0, and four cost 4.7.
    zurich = new_member(data={"privacy": {"maxEpsilon": 4.5}}, approve=ANY_RUN)
    zurich.serve()
    coordinator.start("first", sites=ALONE, privacy=LOCAL)
    wait_for_the_end(zurich, "first")
    coordinator.withdraw("first")

    coordinator.start("honest", sites=ALONE, privacy=LOCAL)
    assert "to epsilon 4.7" in coordinator.wait_for("zurich", "honest", "Refused").reason
    coordinator.start("greedy", sites=ALONE, privacy=LOCAL, rounds=1, really={"rounds": 5})
    zurich.wait_for("past epsilon 4.5, its limit for all runs together")
    updates = [line for line in zurich.audit("sent") if line["task"] == "train" and "tensors" in line]
    assert [line["federation"] for line in updates] == ["first", "first", "greedy"]
    assert "patients has spent epsilon 4.01 of 4.5 under Local" in zurich.run("list")


@pytest.mark.slow(*INPUTS, "runtime/fedkeel/privacy/**/*.py", "runtime/fedkeel/learning/torch_dp_sgd.py")
def test_record_privacy_charges_the_data_set_and_keeps_to_the_runs_own_limit(coordinator, new_member):
    zurich = new_member(
        data={"privacy": {"mode": "Record", "maxEpsilon": 8}},
        learner={"entrypoint": "record_learners:Patients"},
        approve=ANY_RUN,
    )
    shutil.copy(ROOT / "tests/record_learners.py", zurich.folder)
    zurich.serve()
    privacy = {"mode": "Record", "clipNorm": 1.0, "noiseMultiplier": 1.0, "maxEpsilon": 6.0}
    coordinator.start("first", sites=ALONE, privacy=privacy, rounds=20)
    wait_for_the_end(zurich, "first")
    spent = zurich.audit("sent", "first")[-1]["epsilon"]
    assert 4 < spent <= 6
    assert f"patients has spent epsilon {spent:.3g} of 8 under Record" in zurich.run("list")
    coordinator.withdraw("first")
    coordinator.start("second", sites=ALONE, privacy=privacy)
    assert "lower privacy.maxEpsilon" in coordinator.wait_for("zurich", "second", "Refused").reason


@pytest.mark.slow(*INPUTS, "runtime/fedkeel/masking/**/*.py")
def test_members_pin_each_other_once_for_every_run(coordinator, new_member):
    members = [new_member(name) for name in MEMBERS]
    peers = dict(re.findall(r"^(\w+): (sha256:\w+)$", "".join(m.run("check") for m in members), re.M))
    rules = [{"learner": "counter", "secureAggregation": True}]
    for step, member in enumerate(members, 1):
        member.write(data={"secureAggregation": {"peers": peers}, "config": {"step": step}}, approve=rules)
        member.serve()
    for name in ("first", "second"):
        coordinator.start(name, secureAggregation={})
        wait_for_the_end(members[0], name)
        assert members[0].model(name)["w"].tolist() == [4, 4, 4]
        coordinator.withdraw(name)
    uploads = [line for line in members[2].audit("sent") if "tensors" in line]
    assert [line["masked"]["members"] for line in uploads] == [list(MEMBERS)] * 4


@pytest.mark.slow(*INPUTS)
@pytest.mark.parametrize(
    "options",
    [
        {"workflow": {"type": "Statistics"}},
        {"workflow": {"type": "BoostedTrees", "trees": {"target": "ill", "maxDepth": 2}}},
        {"workflow": {"type": "Evaluate"}, "statistics": {}},
        {"statistics": {}, "evaluation": {"crossSite": True, "locallyTuned": True}},
        {"statistics": {}, "learner": {"localTensors": ["steps"]}},
    ],
    ids=["statistics", "trees", "evaluation", "cross-site", "local tensors"],
)
def test_no_task_of_an_honest_run_is_refused(coordinator, new_member, options):
    members = [
        new_member(name, learner={"entrypoint": "learners:Tabled"}, approve=ANY_RUN) for name in MEMBERS
    ]
    sites = ["basel", {"name": "lyon", "tasks": ["Train"]}, {"name": "zurich", "tasks": ["Evaluate"]}]
    coordinator.start("heart", sites=sites, **options)
    for member in members:
        member.serve()
    for member in members:
        wait_until(lambda member=member: member.audit("stopped"))
        assert {line["outcome"] for line in member.audit("sent")} == {"ok"}


@pytest.mark.slow(*INPUTS, "runtime/fedkeel/gateway/**/*.py")
def test_a_site_follows_a_new_ca_and_ignores_mail_that_the_operator_has_not_signed(coordinator, new_member):
    zurich = new_member(approve=ANY_RUN)
    zurich.serve()
    zurich.wait_for("In touch with the consortium")
    coordinator.use_authority(Authority.create(datetime.now(UTC)))
    coordinator.publish()
    new_ca = coordinator.authority.certificate.splitlines()[2].decode()
    wait_until(lambda: new_ca in (zurich.state / "mail.json").read_text())
    coordinator.drop_earlier_authorities()

    genuine = coordinator.signing_key
    coordinator.signing_key = new_key()
    coordinator.start("heart", sites=ALONE)
    zurich.wait_for("has no valid signature")
    assert not zurich.audit("offered")
    coordinator.signing_key = genuine
    coordinator.publish()
    wait_for_the_end(zurich, "heart")


@pytest.mark.slow(*INPUTS)
def test_runs_stop_while_site_yaml_is_broken_and_end_with_a_killed_server(coordinator, new_member, tmp_path):
    fields = {"learner": {"config": {"gate": str(tmp_path), "holdAt": 2}}, "approve": ANY_RUN}
    zurich = new_member(**fields)
    coordinator.start("heart", sites=ALONE)
    zurich.serve()
    held = tmp_path / "held-zurich"
    wait_until(held.exists)
    held.unlink()
    zurich.write(**fields, maxRun=1)
    assert "site.yaml" in coordinator.wait_for("zurich", "heart", "Pending").reason
    wait_until(lambda: zurich.audit("stopped"))
    assert "maxRun: unknown field; did you mean maxRuns?" in zurich.log()

    zurich.write(**fields)
    wait_until(held.exists)
    descendants = psutil.Process(zurich.process.pid).children(recursive=True)
    zurich.process.kill()
    assert psutil.wait_procs(descendants, timeout=60)[1] == []
    (tmp_path / "go").touch()
    zurich.serve()
    wait_for_the_end(zurich, "heart")
    assert zurich.model("heart")["w"].tolist() == [2, 2, 2]


@pytest.mark.slow(*INPUTS, "runtime/fedkeel/gateway/**/*.py")
def test_a_revoked_site_stops_its_runs_and_goes_on_once_it_has_enrolled_again(coordinator, new_member):
    zurich = new_member(approve=ANY_RUN)
    coordinator.start("heart", sites=["zurich", "basel"])
    zurich.serve()
    zurich.wait_for("Joined the federation")
    coordinator.revoke("zurich")
    wait_until(lambda: zurich.audit("stopped"))
    assert "zurich has been revoked or removed" in zurich.run("list")

    zurich.enrol(coordinator.invite("zurich", generation=2).to_text())
    wait_until(lambda: zurich.log().count("Joined the federation") == 2)
