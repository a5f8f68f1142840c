"""A pod that cannot start is explained under its site's name, and a wait that is in order is no fault."""

import pytest

from tests.reconciler.kubelet import container
from tests.reconciler.world import IMAGES

NO_CPU = "0/1 nodes are available: 1 Insufficient cpu. no new claims to deallocate, preemption: 0/1 nodes"


def pending_pod(world, site="a", **options):
    world.kubelet.left_pending.add(site)
    world.federate(**options)
    return world.pod(site, "Pending")


@pytest.mark.parametrize(
    ("waiting", "reason", "text"),
    [
        ("ImagePullBackOff", "ImagePullFailed", "Site a cannot pull the image i: why"),
        (
            "CreateContainerConfigError",
            "ContainerNotCreated",
            "Site a cannot start its container collaborator: why",
        ),
    ],
)
def test_a_container_that_cannot_be_made(world, waiting, reason, text):
    state = container("collaborator", waiting={"reason": waiting, "message": "why"})
    world.kubelet.write(pending_pod(world), containerStatuses=[state])
    world.assert_reported(reason, text)
    assert text in world.plugin("status", "test")


def test_a_volume_that_cannot_be_mounted(world):
    world.kubelet.bind(pod := pending_pod(world))
    world.kubelet.warn(pod, "Pod", "FailedMount", 'MountVolume.SetUp failed: configmap "absent" not found')
    world.assert_reported("MountFailed", "Site a cannot start its pod", 'configmap "absent" not found')


def test_a_pod_that_fits_no_node_is_not_blamed_on_its_unbound_claim(world):
    world.kubelet.cannot_place(pending_pod(world, None), NO_CPU)
    world.assert_reported("Unschedulable", "The aggregator cannot be scheduled", "Insufficient cpu")


def test_a_claim_has_time_to_be_provisioned_but_is_reported_within_a_minute(world):
    pending_pod(world, None)
    world.step(20)
    assert world.degradation() == ""
    world.step(30)
    assert "The aggregator waits for the claim test-results-" in world.degradation()


def test_a_provisioners_complaint_is_passed_on(world):
    pending_pod(world, None)
    (claim,) = world.get("persistentvolumeclaims")
    world.kubelet.warn(
        claim, "PersistentVolumeClaim", "ProvisioningFailed", 'storageclass "absent" not found'
    )
    world.step(11)
    assert 'storageclass "absent" not found' in world.events("ClaimUnbound")[0]


def test_a_quota_that_refuses_the_pod(world):
    world.client.create("resourcequotas", "cpu", spec={"hard": {"requests.cpu": "1"}})
    world.client.patch(
        "resourcequotas/cpu/status", status={"hard": {"requests.cpu": "1"}, "used": {"requests.cpu": "0"}}
    )
    large = {"spec": {"containers": [{"name": "collaborator", "resources": {"requests": {"cpu": "2"}}}]}}
    world.federate(learner={"podTemplate": large})
    world.assert_reported("QuotaExceeded", "Site a cannot have a pod", "exceeded quota")


def test_pod_security_that_refuses_the_pod(world):
    world.federate(learner={"podTemplate": {"spec": {"hostNetwork": True}}})
    world.assert_reported("PodRefused", "Site a cannot have a pod", "hostNetwork")


def test_the_charts_wrong_image_is_replaced_once_the_values_are_mended(world):
    state = container("collaborator", waiting={"reason": "ErrImagePull"})
    world.kubelet.write(pending_pod(world), containerStatuses=[state])
    world.restart_operator(images=IMAGES.model_copy(update={"collaborator": "corrected"}))
    world.kubelet.left_pending.add("a")
    world.until(lambda: [pod["spec"]["containers"][0]["image"] for pod in world.pods("a")] == ["corrected"])
    assert world.status()["images"]["collaborator"] == "corrected"


def test_a_job_that_a_queue_has_suspended_shows_as_queued_and_is_left_alone(world):
    """Kueue suspends a Job that has its label, and lets it go when there is room."""
    world.start(learner={"jobLabels": {"kueue.x-k8s.io/queue-name": "gpus"}})
    job = world.job("a")["metadata"]
    world.client.patch(f"jobs/{job['name']}", spec={"suspend": True})
    world.commit(2, absent="a")
    world.until(lambda: not world.pods("a") and not world.job("a")["status"].get("terminating"))
    world.edit(rounds=20)
    world.until(lambda: "Site a is queued: its Job waits in the queue gpus" in world.status()["message"], 60)
    assert world.degradation() == ""
    world.client.patch(f"jobs/{job['name']}", spec={"suspend": False})
    world.pod("a")
    assert world.job_uid("a") == job["uid"]
