"""`fedkeel run` with an external site, and `fedkeel join`."""

import hashlib
import re

import numpy as np
import pytest

from tests.builders import STATEFUL, assert_identical, wait_until
from tests.faults.rig import free_port

ZURICH = {"name": "zurich", "external": True}


def host(project, sites=("a", ZURICH), seconds=None, **options):
    """Start the run, and return it with the invite."""
    project.port = getattr(project, "port", None) or free_port()
    aggregator = {"externalAddress": f"127.0.0.1:{project.port}", "certificateSeconds": seconds}
    (invite := project.output / "invites/zurich.invite").unlink(missing_ok=True)
    launcher = project.write(sites=sites, aggregator=aggregator, **options).start()
    assert "Send out/invites/zurich.invite to the site zurich" in launcher.stdout.readline()
    return launcher, invite


def test_a_run_outlasts_renewals_and_restarts_of_both_sides_and_ends_as_if_all_were_inside(
    new_project, new_hospital
):
    options = STATEFUL | {"rounds": 5, "evaluation": {"best": {"metric": "loss", "goal": "Maximize"}}}
    inside, project = new_project().write(sites=("a", "zurich"), **options), new_project()
    launcher, invite = host(project, seconds=8, config={"holdAt": 3}, **options)
    hospital, token = new_hospital(entrypoint="learners:Stateful"), invite.read_text()
    site = hospital.start(invite)
    inside.play()
    project.wait_until_held("a", "zurich")
    wait_until(lambda: hospital.log().count("Got a certificate for 8 s") > 4)
    assert "Waiting for the aggregator: " not in hospital.log()
    hospital.kill(site)
    launcher.terminate()
    shown = project.finish(launcher, 143)

    site, launcher = hospital.start(), project.start()
    project.let_go()
    shown += project.finish(launcher)
    assert "Saved" in hospital.finish(site)
    for name in ("last", "best"):
        assert_identical(project.model(name), inside.model(name))
        assert_identical(hospital.model(name), inside.model(name))
    assert project.model("last")["steps"] != project.model("best")["steps"]
    assert "Send" not in shown
    log = (project.output / "logs/aggregator.log").read_text()
    assert log.count("zurich enrolled") == 1 < log.count("a renewed its certificate")
    assert token.strip()[-40:] not in shown + log + hospital.log()


def test_the_site_decides_what_runs_and_what_leaves(project, new_hospital):
    launcher, invite = host(
        project, sites=[ZURICH], entrypoint="absent:nothing", config={"step": 100, "size": 2}
    )
    hospital = new_hospital(entrypoint="learners:Indiscreet", config={"step": 1}, metrics=["loss"])
    assert "patient 4711" in hospital.join(invite)
    shown = project.finish(launcher)
    assert project.model()["w"].tolist() == [2, 2]
    assert project.history()[1]["sites"]["zurich"]["train"]["metrics"] == {}
    assert "loss" in project.history()[1]["evaluate"]
    everything = shown + "".join(
        path.read_text(errors="replace") for path in project.output.rglob("*") if path.is_file()
    )
    assert "KeyError (the details stay on the site)" in everything
    assert "patient" not in everything
    first, second, _ = (line for line in hospital.sent() if line["task"] == "train")
    assert (first["outcome"], "tensors" in first) == ("exception", False)
    content = np.float32([1, 1]).tobytes() + np.array(1).tobytes()
    assert (second["round"], second["tensors"], second["bytes"]) == (1, ["w", "steps"], len(content))
    assert (second["sha256"], second["metrics"]) == (hashlib.sha256(content).hexdigest(), {})


def test_check_spends_no_invite_and_gives_the_digest_that_pins_the_settings(project, new_hospital):
    privacy = {"mode": "Local", "clipNorm": 1, "noiseMultiplier": 1}
    launcher, invite = host(project, config={"step": 2}, privacy=privacy, rounds=3)
    hospital = new_hospital()
    wait_until(lambda: hospital.start(invite, "--check").wait() == 0)
    assert re.findall(r"^ok +(\w+)", hospital.log(), re.M) == [
        "DNS",
        "TCP",
        "TLS",
        "token",
        "version",
        "settings",
    ]
    assert not hospital.state.exists()
    digest = re.search("settingsDigest: (.*)", hospital.log())[1]
    hospital.write(settingsDigest=digest, privacy={"maxEpsilon": 5}).join(invite)
    project.finish(launcher)
    results = [line["sites"]["zurich"]["train"] for line in project.history()[1:]]
    assert [result["outcome"] for result in results] == ["ok", "refused", "refused"]
    assert "past epsilon 5" in results[1]["message"]


@pytest.mark.parametrize(
    ("terms", "objection"),
    [
        ({"settingsDigest": f"sha256:{'0' * 64}"}, "the federation's settings have the digest"),
        ({"privacy": {"maxEpsilon": 8}}, "this site requires spec.privacy with mode Local"),
        ({"secureAggregation": {}}, "this site requires spec.secureAggregation, and the federation masks"),
    ],
)
def test_a_site_that_objects_runs_no_learner_and_the_run_says_why(project, new_hospital, terms, objection):
    launcher, invite = host(project, sites=[ZURICH])
    hospital = new_hospital(**terms)
    hospital.join(invite, expect=1)
    assert f"SiteRefused: {objection}" in project.finish(launcher, 1)
    assert not (hospital.state / "cache").exists()
    assert {line["outcome"] for line in hospital.sent()} == {"refused"}


def test_a_site_gives_up_after_its_silence_and_a_revoked_one_needs_a_new_invite(project, new_hospital):
    launcher, invite = host(project, config={"holdAt": 2})
    hospital, old = new_hospital(giveUpAfterSeconds=5), invite.read_text()
    wait_until(lambda: hospital.start(invite, "--check").wait() == 0)
    site = hospital.start(invite)
    project.wait_until_held("a")
    launcher.terminate()
    project.finish(launcher, 143)
    assert "Giving up after 5 s without the aggregator" in hospital.finish(site, 75)

    project.let_go()
    launcher, invite = host(project, sites=["a", ZURICH | {"credentialGeneration": 2}], config={"holdAt": 2})
    assert "the certificate of zurich has been revoked" in hospital.write().join(expect=1)
    assert "the invite of zurich has been revoked" in new_hospital().join(old, expect=1)
    hospital.join(invite)
    project.finish(launcher)
    assert project.history()[-1]["round"] == 2


def test_a_broken_learner_costs_no_model_and_one_that_cannot_be_saved_is_named(project, new_hospital):
    launcher, invite = host(project)
    hospital = new_hospital(entrypoint="learners:Typo")
    (hospital.state / "best.safetensors").mkdir(parents=True)
    shown = hospital.join(invite, expect=1)
    project.finish(launcher)
    assert "when best.safetensors was handed out" in shown
    assert_identical(hospital.model(), project.model())


def test_external_sites_need_an_address(project):
    assert "need spec.aggregator.externalAddress" in project.write(sites=[ZURICH]).run(1)


def test_nan_from_an_external_site_counts_against_the_model(project, new_hospital):
    launcher, invite = host(project, entrypoint="learners:Diverging", rounds=4)
    hospital = new_hospital(entrypoint="learners:Diverging", metrics=["loss"])
    hospital.join(invite)
    assert "The best model stays that of round 1" in project.finish(launcher)
    assert project.model("best")["steps"] == 1
    assert sum(line.get("notFinite") == ["loss"] for line in hospital.sent()) == 3
