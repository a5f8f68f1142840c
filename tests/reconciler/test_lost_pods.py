"""A pod that crashes, is evicted or is deleted: what is said, how soon it is replaced, and what is kept."""

import pytest

from fedkeel.process import Exit
from tests.reconciler.kubelet import conditions, container, ended

pytestmark = pytest.mark.slow(
    "operator/**/*.py", "runtime/fedkeel/status/*.py", "runtime/fedkeel/process.py", "tests/reconciler/*.py"
)
LOW_MEMORY = {
    "reason": "Evicted",
    "message": "The node was low on resource: memory. Container collaborator was using 3Gi.",
    "conditions": conditions(Ready=False, DisruptionTarget=True),
}
INIT = {
    "name": "unpack",
    "image": "other",
    "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
}
FULL_VOLUME = {"reason": "Evicted", "message": 'Usage of EmptyDir volume "scratch" exceeds the limit "1Gi".'}


def lose_pod(world, site, code=None, **ending):
    """Return the pod's name, and whether its Job was replaced rather than left to back off."""
    pod, uid = world.pod(site), world.job_uid(site)
    world.until(lambda: world.job(site)["status"].get("ready"))
    if code is None:
        world.client.delete(f"pods/{pod['metadata']['name']}")
    else:
        world.kubelet.end(pod, code, **ending)

    def is_accounted_for():
        status = (world.job(site) or {}).get("status", {})
        return not any(map(status.get, ("active", "terminating", "uncountedTerminatedPods")))

    world.until(lambda: is_accounted_for() or world.job_uid(site) != uid)
    world.step()
    job = world.job(site)
    return pod["metadata"]["name"], not job or job["metadata"]["uid"] != uid or "deletionTimestamp" in job[
        "metadata"
    ]


@pytest.mark.parametrize(
    ("code", "ending", "reason", "texts"),
    [
        (
            1,
            {"message": "Traceback\nno licence"},
            "Crashed",
            ["exited with code 1", "-c collaborator. no licence"],
        ),
        (
            137,
            {"reason": "OOMKilled"},
            "OutOfMemory",
            ["killed for lack of memory", "raise the memory limit"],
        ),
        (
            137,
            {"said": LOW_MEMORY},
            "Evicted",
            ["evicted from node test-", "was using 3Gi", "requests and limits"],
        ),
        (143, {"said": FULL_VOLUME}, "Evicted", ["evicted from node test-", '"scratch" exceeds the limit']),
    ],
    ids=["crash", "memory limit", "node pressure", "volume limit"],
)
def test_the_cause_is_reported_and_outlives_the_job_with_the_pod(world, code, ending, reason, texts):
    world.start()
    world.step(10)
    name, is_replaced = lose_pod(world, "a", code, **ending)
    assert is_replaced
    world.until(lambda: len(world.pods("a")) == 2 and world.job("a")["status"].get("ready"))
    assert world.get(f"pods/{name}")["status"]["phase"] == "Failed"
    world.assert_reported(reason, "Site a", *texts)
    world.step(60)
    assert world.degradation() == ""


def test_a_pod_that_the_kubelet_refuses_is_reported(world):
    world.kubelet.left_pending.add("a")
    world.federate()
    world.kubelet.bind(pod := world.pod("a", "Pending"))
    world.kubelet.write(
        pod, phase="Failed", reason="OutOfcpu", message="Pod was rejected: Node didn't have enough cpu"
    )
    world.assert_reported("Evicted", f"Site a was refused by node {world.kubelet.node}", "enough cpu")


def test_a_failed_init_container_is_named(world):
    world.kubelet.left_pending.add("a")
    world.federate(learner={"podTemplate": {"spec": {"initContainers": [INIT]}}})
    pod, waiting = world.pod("a", "Pending"), container("collaborator", waiting={"reason": "PodInitializing"})
    world.kubelet.write(
        pod, phase="Failed", initContainerStatuses=[ended("unpack", 2)], containerStatuses=[waiting]
    )
    world.assert_reported(
        "Crashed", "code 2 in container unpack", f"logs {pod['metadata']['name']} -c unpack"
    )


def test_repeated_evictions_back_off_and_stay_in_the_status_until_a_round_is_committed(world):
    world.start()
    world.step(10)
    first, _ = lose_pod(world, "a", 137, said=LOW_MEMORY)
    second, is_replaced = lose_pod(world, "a", 137, said=LOW_MEMORY)
    assert not is_replaced
    assert {pod["metadata"]["name"] for pod in world.pods("a")} == {first, second}
    world.pod("a")
    world.step(3600)
    assert "it has lost 2 pods since round 1" in world.degradation()
    assert len(world.events("Evicted")) == 1

    world.commit(2)
    world.until(lambda: world.degradation() == "", 60)
    third, is_replaced = lose_pod(world, "a", 137, said=LOW_MEMORY)
    assert is_replaced
    world.until(
        lambda: (
            [p["metadata"]["name"] for p in world.pods("a") if p["status"]["phase"] == "Failed"] == [third]
        )
    )


def test_a_crash_does_not_slow_the_deletions_after_it_and_only_a_run_of_those_backs_off(world):
    world.start()
    world.step(10)
    assert lose_pod(world, None, 137)[1]
    world.commit(2)
    assert [lose_pod(world, None)[1] for _ in range(4)] == [True, True, True, False]
    world.assert_reported("Evicted", "The aggregator keeps losing its pod")
    assert "exited" not in world.degradation()


def test_a_site_that_always_crashes_gets_a_pause_although_rounds_go_on_without_it(world):
    world.start()
    world.step(-3600)
    assert not lose_pod(world, "a", 1)[1]


def test_a_pod_whose_sidecar_outlives_our_container_is_reported_and_ended(world):
    world.start(learner={"podTemplate": {"spec": {"containers": [INIT | {"name": "proxy"}]}}})
    pod, statuses = world.pod("a"), [ended("collaborator", 137, "OOMKilled"), container("proxy", running={})]
    world.kubelet.write(
        pod, containerStatuses=statuses, conditions=conditions(Ready=False, ContainersReady=False)
    )
    world.assert_reported("OutOfMemory", "limit of container collaborator")
    assert world.pod("a")["spec"]["activeDeadlineSeconds"] == 1


def test_a_fatal_exit_of_the_aggregator_stalls_the_run_and_ends_a_wait_for_it(world, tmp_path):
    world.start()
    world.said = None
    world.kubelet.end(world.pod(None), Exit.FATAL)
    world.assert_reported("JobFailed", "The Job of the aggregator has failed")
    assert world.condition("Stalled")["status"] == "True"
    (tmp_path / "history.jsonl").write_text("earlier")
    assert "cannot end until" in world.plugin("fetch", "test", "--wait", "--output", tmp_path, expect=1)
    assert "holds is from before" in world.plugin("fetch", "test", "--output", tmp_path, expect=1)
    assert (tmp_path / "history.jsonl").read_text() == "earlier"


def test_the_first_crash_of_a_run_does_not_slow_a_deletion_in_the_same_round(world):
    world.start(round=0)
    world.step(10)
    assert lose_pod(world, "a", 1)[1]
    assert lose_pod(world, "a")[1]


@pytest.mark.parametrize("is_suspended", [False, True])
def test_a_pod_that_a_healthy_node_cannot_end_is_not_waited_for(world, is_suspended):
    world.start()
    name, uid = world.pod("a")["metadata"]["name"], world.job_uid("a")
    world.kubelet.cannot_end.add(name)
    world.client.delete(f"pods/{name}")
    world.edit(suspend=is_suspended)
    world.until(lambda: not (world.job("a") or {"status": {}})["status"].get("ready"))
    world.step(60)
    assert world.job_uid("a") == uid
    if is_suspended:
        world.until(lambda: world.status()["phase"] == "Suspended", 10)
    else:
        world.assert_reported(
            "PodStuck", f"Site a has a pod that does not end on node {world.kubelet.node}", name
        )
        world.wait_for_a_new_job("a", uid)
