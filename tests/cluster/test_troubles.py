"""What keeps a site from working shows in the Federation's conditions and Events, under the site's name."""

import json
import time

import pytest

from tests.builders import wait_until
from tests.cluster.kube import call


def site(name, container=None, **spec):
    containers = [{"name": "collaborator", **(container or {})}]
    return {"name": name, "podTemplate": {"spec": {"containers": containers, **spec}}}


def mounting(name, **source):
    mounts = {"volumeMounts": [{"name": "data", "mountPath": "/data"}]}
    return site(name, mounts, volumes=[{"name": "data", **source}])


def degradation(namespace):
    conditions = namespace.status().get("conditions", ())
    return next((c["message"] for c in conditions if (c["type"], c["status"]) == ("Degraded", "True")), "")


def assert_reported(namespace, expected):
    started_at = time.monotonic()
    for reason, texts in expected.items():
        wait_until(lambda: any(all(t in line for t in texts) for line in degradation(namespace).splitlines()))  # noqa: B023
        wait_until(lambda: any(r == reason and texts[0] in message for r, message in namespace.events()))  # noqa: B023
        print(f"{reason} showed within {time.monotonic() - started_at:.0f} s")


def test_pods_that_cannot_start_are_explained_and_can_be_fixed_in_place(namespace):
    namespace.kubectl("create", "quota", "cpu", "--hard=requests.cpu=10")
    claim = {
        "storageClassName": "absent",
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": "1Gi"}},
    }
    namespace.apply(
        {"apiVersion": "v1", "kind": "PersistentVolumeClaim", "metadata": {"name": "data"}, "spec": claim}
    )
    wait_until(lambda: namespace.get("quota", "cpu")["status"].get("used"))
    sites = [
        site("a", {"image": "localhost/absent:1"}),
        site("b", nodeSelector={"no-such": "node"}),
        site("c", {"resources": {"requests": {"cpu": "11"}}}),
        mounting("d", persistentVolumeClaim={"claimName": "data"}),
        mounting("e", configMap={"name": "absent"}),
    ]
    namespace.federate(sites=sites)
    assert_reported(
        namespace,
        {
            "ImagePullFailed": ["Site a cannot pull the image localhost/absent:1"],
            "Unschedulable": ["Site b cannot be scheduled", "selector"],
            "QuotaExceeded": ["Site c cannot have a pod", "exceeded quota"],
            "ClaimUnbound": ["Site d waits for the claim data"],
            "MountFailed": ["Site e cannot start its pod", 'configmap "absent" not found'],
        },
    )
    assert namespace.kubectl("fedkeel", "status", "test").stdout.count("Site ") == 5
    namespace.federate(sites="abc")
    namespace.wait_for("Complete")
    assert degradation(namespace) == ""


def test_a_learners_exception_degrades_a_run_that_goes_on(namespace):
    sites = [
        {"name": "a", "config": {"holdAt": 1, "gate": "/tmp"}},
        {"name": "b", "config": {"fault": "raise"}},
    ]
    namespace.federate("learners:Faulty", sites=sites)
    assert_reported(namespace, {"TaskFailed": ["b failed at training in round 1", "KeyError"]})


@pytest.fixture
def absent_node(namespace):
    """The test cluster enforces no memory limit, so the test plays the kubelet of this node."""
    node = {"metadata": {"name": namespace.name}, "spec": {"unschedulable": True}}
    namespace.apply({"apiVersion": "v1", "kind": "Node", **node})
    yield namespace.name
    call("kubectl", "delete", "node", namespace.name)


def test_a_crash_and_an_oom_kill_are_told_apart(namespace, absent_node):
    crashing = site("a", {"command": ["python", "-c", "raise SystemExit('no licence file')"]})
    namespace.federate(sites=[crashing, site("b", nodeName=absent_node)])
    pod, *_ = wait_until(lambda: namespace.get("pods", "--selector=fedkeel.io/site=b"))
    state = {
        "terminated": {
            "exitCode": 137,
            "reason": "OOMKilled",
            "finishedAt": pod["metadata"]["creationTimestamp"],
        }
    }
    container = {
        "name": "collaborator",
        "image": "i",
        "imageID": "",
        "ready": False,
        "restartCount": 0,
        "state": state,
    }
    killed = json.dumps({"status": {"phase": "Failed", "containerStatuses": [container]}})
    namespace.kubectl(
        "patch", "pod", pod["metadata"]["name"], "--subresource=status", "--type=merge", "-p", killed
    )
    assert_reported(
        namespace,
        {
            "OutOfMemory": ["Site b was killed for lack of memory", "raise the memory limit"],
            "Crashed": ["Site a exited with code 1", "no licence file"],
        },
    )
