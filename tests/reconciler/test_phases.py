"""From creation to the end, and what Helm and Flux make of each phase."""

from fedkeel.status.history import Best
from fedkeel.status.live import SiteStatus


def kstatus(world):
    """The rules for a custom resource. tests/cluster/test_installation.py has Helm apply them."""
    found = world.get("federations/test")
    holds = {c["type"]: c["status"] == "True" for c in found["status"].get("conditions", ())}
    if found["status"]["observedGeneration"] != found["metadata"]["generation"]:
        return "InProgress"
    return "Failed" if holds.get("Stalled") else "Current" if holds.get("Ready", True) else "InProgress"


def test_kstatus_reads_every_phase_rightly(world):
    world.federate(rounds=9)
    assert kstatus(world) == "InProgress"
    assert "is it watching this namespace?" in world.plugin("status", "test")
    world.step()
    assert kstatus(world) == "InProgress"
    world.start()
    assert kstatus(world) == "Current"
    world.commit(2, absent="a")
    assert kstatus(world) == "InProgress"
    world.finish("Failed")
    assert kstatus(world) == "Failed"
    world.edit(suspend=True)
    world.until(lambda: world.status()["phase"] == "Suspended")
    assert (kstatus(world), world.get("jobs")) == ("Current", [])
    world.edit(suspend=False)
    world.finish()
    assert kstatus(world) == "Current"
    assert [len(world.events(reason)) for reason in ("Failed", "Suspended", "Resumed", "Succeeded")] == [
        1
    ] * 4
    assert "raise spec.rounds" in world.plugin("resume", "test")


def test_a_run_that_the_first_release_saw_succeed_becomes_ready_and_stays_finished(world):
    world.start()
    world.finish(best=Best(round=1, metric="accuracy", goal="Maximize", value=0.9921465968586387))
    released = [c | {"status": "False"} if c["type"] == "Ready" else c for c in world.status()["conditions"]]
    earlier = {"conditions": [c for c in released if c["type"] != "Stalled"], "bestRounded": None}
    world.client.patch("federations/test/status", status=earlier)
    claim = f"persistentvolumeclaims/{world.status()['storage']['claimName']}"
    world.client.patch(claim, metadata={"annotations": {"fedkeel.io/outcome": None}})
    world.restart_operator()
    world.step(5)
    assert world.get(claim)["metadata"]["annotations"]["fedkeel.io/outcome"].startswith("Succeeded")
    assert (kstatus(world), len(world.events("Succeeded"))) == ("Current", 1)
    assert " 0.9921 " in world.namespace.kubectl("get", "federations").stdout


def test_a_job_that_the_first_release_stopped_is_replaced_when_the_run_goes_on(world):
    world.start()
    job = world.job("a")["metadata"]
    stopped = {"metadata": {"annotations": {"fedkeel.io/run-id": None}}, "spec": {"suspend": True}}
    world.client.patch(f"jobs/{job['name']}", **stopped)
    world.edit(rounds=30)
    world.wait_for_a_new_job("a", job["uid"])
    assert not world.job("a")["spec"]["suspend"]


def test_the_status_shows_devices_and_problems_and_the_time_left_only_while_it_trains(world):
    world.start()
    world.say(round=1, seconds_per_round=60)
    site = SiteStatus(name="a", connected=True, device="cuda:0", problem="training in round 2: KeyError")
    world.said.collaborators.sites[:] = [site]
    world.assert_reported("TaskFailed", "a failed at training in round 2: KeyError")
    shown = world.plugin("status", "test")
    assert "cuda:0" in shown
    assert "about 0:08:00" in shown
    world.say(round=1, seconds_per_round=60, absent="a")
    world.step()
    assert "Time left" not in world.plugin("status", "test")


def test_pods_that_never_hear_of_the_end_are_deleted_and_a_failed_one_is_kept(world):
    world.start("ab")
    world.step(-3600)
    world.kubelet.end(crashed := world.pod("b"), 1)
    world.until(lambda: world.job("b")["status"].get("failed"))
    world.finish("Failed")
    assert world.is_released
    world.kubelet.end(aggregator := world.pod(None), 0)
    world.until(lambda: world.job(None)["status"].get("completionTime"))
    assert len(world.get("jobs")) == 3
    world.step(40)
    world.until(lambda: len(world.get("jobs")) == 1)
    assert world.uids("pods").keys() == {pod["metadata"]["name"] for pod in (crashed, aggregator)}
    world.edit(ttlSecondsAfterFinished=0)
    world.until(lambda: not world.get("pods"))


def test_a_ttl_removes_the_pods_and_the_reclaim_policy_the_claims(world):
    world.start(learner={"stateStorage": {}})
    world.finish()
    world.end_pods()
    ended, jobs = world.condition("Complete"), world.uids("jobs")
    world.edit(ttlSecondsAfterFinished=3600, storage={"reclaimPolicy": "Delete"})
    assert 3500 < world.step().total_seconds() <= 3600
    assert world.uids("jobs") == jobs
    world.step(3600)
    world.until(lambda: not (world.get("jobs") or world.get("pods") or world.get("services")))
    assert world.condition("Complete") == ended | {"observedGeneration": 2}
    assert len(world.get("persistentvolumeclaims")) == 2
    world.client.delete("federations/test")
    world.until(lambda: not world.get("persistentvolumeclaims"))


def test_a_federation_does_not_inherit_the_outcome_of_the_one_it_replaces(world):
    world.start()
    world.finish()
    world.client.delete("federations/test", propagationPolicy="Orphan")
    world.until(lambda: not world.get("federations"))
    world.federate()
    world.step()
    assert (world.status()["phase"], world.status()["round"]) == ("Pending", 0)
