"""Several runs under one name, and the claims that they are kept in."""

import pytest

CLAIMS = "persistentvolumeclaims"
WITH_STATE = {"learner": {"stateStorage": {}}}


def results(world, name="test"):
    return world.status(name)["storage"]["claimName"]


def listed(world):
    return [line.split() for line in world.plugin("runs", "test").splitlines()[1:]]


def test_a_new_run_id_starts_from_nothing_with_other_frozen_fields_and_the_last_run_stays(world):
    world.start(**WITH_STATE)
    world.finish()
    first, claims, jobs, secrets = (
        results(world),
        world.uids(CLAIMS),
        world.uids("jobs"),
        world.uids("secrets"),
    )
    world.said = None
    world.edit(runId="second", seed=7, learner={"entrypoint": "other:build"})
    world.until(
        lambda: world.uids("jobs").keys() == jobs.keys() and not world.uids("jobs").items() & jobs.items()
    )
    status = world.status()
    assert (status["runId"], status["phase"], status["round"]) == ("second", "Pending", 0)
    assert len(world.events("RunChanged")) == 1
    assert claims.items() < world.uids(CLAIMS).items()
    for site in (None, "a"):
        mounted = str(world.pod(site)["spec"]["volumes"])
        assert [name for name in (*claims, *secrets) if name in mounted] == []
    assert sorted((row[0], row[1], row[3]) for row in listed(world)) == sorted(
        [(first, "-", "Succeeded"), (results(world), "second", "Pending")]
    )

    world.edit(runId=None, seed=0, learner={"entrypoint": "learners:Counter"})
    world.step()
    assert results(world) == first


def test_the_last_runs_pods_end_even_if_the_new_runs_are_refused(world):
    world.start()
    world.edit(runId="second", aggregator={"podTemplate": {"spec": {"nodeSelectr": {}}}})
    world.until(lambda: not world.pods(None))
    world.assert_reported("ChildRefused", "nodeSelectr")


def test_an_earlier_run_is_deleted_with_its_sites_claims_but_not_unasked_and_not_the_current_one(world):
    world.federate(runId="first", **WITH_STATE)
    world.step()
    doomed = world.uids(CLAIMS)
    world.edit(runId="second")
    world.until(lambda: len(world.get(CLAIMS)) == 4)
    assert "is the current run" in world.plugin("delete-run", "test", "second", "--yes", expect=1)
    assert "has no stored run 'third'" in world.plugin("delete-run", "test", "third", expect=1)
    assert "1 of the sites' claims?" in world.plugin("delete-run", "test", "first", given="n\n", expect=1)
    kept = world.uids(CLAIMS).keys() - doomed.keys()
    world.plugin("delete-run", "test", "first", given="y\n")
    assert world.uids(CLAIMS).keys() == kept
    assert [row[1] for row in listed(world)] == ["second"]


def test_a_claim_that_a_federation_names_or_a_user_brought_is_not_deleted(world):
    world.federate()
    world.step()
    made = results(world)
    world.client.delete("federations/test")
    world.federate("next", storage={"existingClaim": made}, suspend=True)
    assert "current run of Federation next" in world.plugin("delete-run", "test", made, "--yes", expect=1)

    world.client.create(CLAIMS, "mine", spec=world.get(f"{CLAIMS}/{made}")["spec"])
    world.federate(storage={"existingClaim": "mine"})
    world.step()
    world.client.delete("federations/test")
    assert "did not make the claim mine" in world.plugin("delete-run", "test", "mine", "--yes", expect=1)
    assert world.uids(CLAIMS).keys() == {made, "mine"}


def test_a_run_id_that_two_federations_have_had_is_not_guessed_at(world):
    for _ in range(2):
        world.federate(runId="same")
        world.until(lambda: world.status().get("storage") and world.get(f"{CLAIMS}/{results(world)}"))
        world.client.delete("federations/test")
    assert "2 runs of test have the runId same; name test-results-" in world.plugin(
        "fetch", "test", "--run=same", expect=1
    )


def test_runs_at_a_url_have_a_folder_each_and_no_claim(world):
    world.federate(storage={"url": "s3://runs/team/"})
    world.step()
    world.edit(runId="v1.2")
    world.until(lambda: len(listed(world)) == 2)
    folder = f"s3://runs/team/test-{world.get('federations/test')['metadata']['uid']}"
    assert {row[-1] for row in listed(world)} == {folder, f"{folder}-v1.2"}
    assert world.get(CLAIMS) == []


def test_a_reclaim_policy_of_delete_spares_the_runs_from_before_it(world):
    world.federate()
    world.step()
    first = results(world)
    world.edit(runId="second", storage={"reclaimPolicy": "Delete"})
    world.until(lambda: len(world.get(CLAIMS)) == 2)
    world.client.delete("federations/test")
    world.until(lambda: list(world.uids(CLAIMS)) == [first])


def test_a_lost_claim_is_reported_rather_than_retrained(world, tmp_path):
    world.start(round=2)
    world.finish()
    world.client.delete(f"{CLAIMS}/{results(world)}")
    assert "is deleted" in world.plugin("fetch", "test", "--output", tmp_path, expect=1)
    world.said = None
    world.edit(rounds=30)
    world.assert_reported("ResultsLost", "which held round 2, is gone")
    assert world.get(CLAIMS) == []


def test_an_existing_claim_continues_a_run_with_its_sites_claims_once_that_has_stopped(world):
    world.start(storage={"reclaimPolicy": "Delete"}, **WITH_STATE)
    claims = world.uids(CLAIMS)
    world.federate("next", storage={"existingClaim": results(world)}, **WITH_STATE)
    world.step(name="next")
    assert "Federation test is using claim" in world.status("next")["message"]
    world.edit(suspend=True)
    world.until(lambda: world.status()["phase"] == "Suspended")
    world.step(name="next")
    mounted = str([job["spec"]["template"]["spec"]["volumes"] for job in world.get("jobs")])
    assert [name for name in claims if name not in mounted] == []
    world.client.delete("federations/test", propagationPolicy="Foreground")
    world.until(lambda: not world.get("federations/test"), name="next")
    assert world.uids(CLAIMS) == claims


@pytest.mark.parametrize("can_expand", [True, False])
def test_the_results_claim_grows_with_no_restart_or_the_status_says_why_not(world, can_expand):
    world.client.create("storageclasses", world.name, provisioner="none", allowVolumeExpansion=can_expand)
    world.start(storage={"storageClassName": world.name, "size": "1.5Gi"})
    world.bind_claims()
    jobs = world.uids("jobs")
    world.edit(storage={"size": "2G"})
    world.step(15)
    (claim,) = world.get(CLAIMS)
    assert claim["spec"]["resources"]["requests"]["storage"] == ("2G" if can_expand else "1536Mi")
    assert ("needs allowVolumeExpansion" in world.degradation()) != can_expand
    assert (world.uids("jobs"), world.status()["message"]) == (jobs, "Training")


def test_a_new_scratch_size_replaces_only_the_aggregator(world):
    world.start()
    aggregator_uid = world.job_uid(None)
    site_uid = world.job_uid("a")
    world.edit(storage={"scratchSize": "200Gi"})
    world.wait_for_a_new_job(None, aggregator_uid)
    assert world.job_uid("a") == site_uid
    volumes = {volume["name"]: volume for volume in world.job(None)["spec"]["template"]["spec"]["volumes"]}
    claim = volumes["fedkeel-tmp"]["ephemeral"]["volumeClaimTemplate"]
    assert claim["spec"]["resources"]["requests"] == {"storage": "200Gi"}
    assert volumes["fedkeel-manifest"]["configMap"]["name"] in world.uids("configmaps")
