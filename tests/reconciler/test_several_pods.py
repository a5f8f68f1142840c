"""A site with `pods`. tests/cluster/test_pods.py trains one."""

import json

from fedkeel_operator.manifests.names import POD_LABEL
from tests.reconciler.kubelet import site_of

SCRIPT = {"command": ["torchrun", "train.py"]}


def others_job(world):
    return next((job for job in world.get("jobs") if POD_LABEL in job["metadata"]["labels"]), None)


def others_uid(world):
    return (job := others_job(world)) and job["metadata"]["uid"]


def other_pod(world, number):
    """Wait for that pod of the present Job."""

    def is_it(pod):
        meta = pod["metadata"]
        is_owned = meta["ownerReferences"][0]["uid"] == others_uid(world)
        return is_owned and meta["labels"]["batch.kubernetes.io/job-completion-index"] == str(number - 1)

    return world.until(lambda: next(filter(is_it, world.get("pods")), None))


def first_pod(world):
    (pod,) = (pod for pod in world.get("pods") if pod["metadata"]["labels"].get(POD_LABEL) == "first")
    return pod


def own_network(world):
    found = [*world.get("services"), *world.get("networkpolicies")]
    return [child for child in found if site_of(child)]


def wait_for_new_others(world, old_uid, count, seconds=0):
    world.until(lambda: others_uid(world) not in (None, old_uid), seconds)
    world.until(lambda: others_job(world)["status"].get("ready") == count)


def test_only_the_first_pod_has_the_certificate_and_the_state_and_edits_leave_nothing_behind(world):
    site = "s" * 63
    world.start([{"name": site, "pods": 3}], learner=SCRIPT | {"stateStorage": {}})
    first = first_pod(world)
    assert "secretName" in json.dumps(first["spec"])
    assert "claimName" in json.dumps(first["spec"])
    for number in (1, 2):
        assert "secretName" not in json.dumps(other_pod(world, number)["spec"])
        assert "claimName" not in json.dumps(other_pod(world, number)["spec"])
    service, _ = own_network(world)
    assert service["spec"]["clusterIP"] == "None"
    selector = service["spec"]["selector"].items()
    selected = [pod for pod in world.get("pods") if selector <= pod["metadata"]["labels"].items()]
    assert [pod["metadata"]["uid"] for pod in selected] == [first["metadata"]["uid"]]

    uid = others_uid(world)
    world.edit(collaborators=[{"name": site, "pods": 2}])
    wait_for_new_others(world, uid, count=1)
    world.until(lambda: first["metadata"]["name"] not in world.uids("pods"))

    # The last edit comes while the Job is still being deleted for the one before.
    world.kubelet.cannot_end.add(other_pod(world, 1)["metadata"]["name"])
    world.edit(collaborators=[{"name": site, "pods": 4}])
    world.until(lambda: "deletionTimestamp" in others_job(world)["metadata"])
    world.edit(collaborators=[{"name": site}])
    world.step()
    world.kubelet.cannot_end.clear()
    world.until(lambda: others_job(world) is None)
    assert own_network(world) == []


def test_a_pod_that_crashes_or_loses_its_node_is_named_and_replaced_while_the_first_stays(world):
    world.start([{"name": "a", "pods": 3}], learner=SCRIPT)
    first = first_pod(world)
    uid = others_uid(world)
    world.kubelet.node = world.kubelet.add_node("second")
    crashed = other_pod(world, 2)
    world.step(10)
    world.kubelet.end(crashed, 137, reason="OOMKilled")
    wait_for_new_others(world, uid, count=2)
    assert "Pod 2 of site a was killed for lack of memory" in world.degradation()
    assert crashed["metadata"]["name"] in world.uids("pods")

    uid = others_uid(world)
    dead = world.kubelet.kill_node()
    # The site is still connected, which would spare a first pod.
    wait_for_new_others(world, uid, count=2, seconds=1)
    assert f"Pod 1 of site a lost its node {dead}" in world.degradation()
    assert first_pod(world)["metadata"]["uid"] == first["metadata"]["uid"]


def start_with_two_pods_pending(world):
    """Start a site of three pods, and have pods 1 and 2 replaced by ones that stay pending."""
    world.start([{"name": "a", "pods": 3}], learner=SCRIPT)
    uid = others_uid(world)
    world.kubelet.left_pending.add("a")
    world.client.delete(f"pods/{other_pod(world, 1)['metadata']['name']}")
    world.until(lambda: others_uid(world) not in (None, uid))


def test_one_pod_that_cannot_be_scheduled_is_named_and_suspending_removes_all(world):
    start_with_two_pods_pending(world)
    world.kubelet.cannot_place(other_pod(world, 2), "Insufficient nvidia.com/gpu")
    world.kubelet.start(other_pod(world, 1))
    world.until(lambda: others_job(world)["status"].get("ready") == 1)
    world.assert_reported("Unschedulable", "Pod 2 of site a cannot be scheduled: Insufficient nvidia.com/gpu")

    world.edit(suspend=True)
    world.until(lambda: world.status()["phase"] == "Suspended")
    assert world.get("pods") == []
    assert own_network(world) == []


def test_a_first_pod_that_waits_for_the_others_says_whether_they_have_started(world):
    start_with_two_pods_pending(world)
    world.kubelet.start(other_pod(world, 1))
    world.kubelet.fail_probe(first_pod(world))
    world.until(lambda: sum(job["status"].get("ready", 0) for job in world.get("jobs")) == 2)
    world.step(5)
    assert "waits for its other pods" not in world.degradation()
    # Pod 2 stays Pending with no word from Kubernetes, while the site is connected and holds a task.
    world.assert_reported("PodsMissing", "Site a waits for its other pods: these have not started: 2;")

    world.kubelet.start(other_pod(world, 2))
    world.assert_reported("PodsUnreachable", "Site a has pods that cannot reach each other", "port 7444")
    assert "cannot reach each other" in world.plugin("status", "test")

    world.kubelet.start(first_pod(world))
    world.until(lambda: "cannot reach each other" not in world.degradation())

    # A first pod that was Pending for long is not ready for a moment after its start, which is no fault.
    world.kubelet.fail_probe(first_pod(world))
    statuses = first_pod(world)["status"]["containerStatuses"]
    statuses[0]["state"]["running"]["startedAt"] = "2999-01-01T00:00:00Z"
    world.kubelet.write(first_pod(world), containerStatuses=statuses)
    world.until(lambda: sum(job["status"].get("ready", 0) for job in world.get("jobs")) == 3)
    world.step(100)
    assert "cannot reach each other" not in world.degradation()
