"""What keeps a site from working shows in the Federation's conditions and Events, under the site's name."""

import time
from functools import partial

import pytest

from tests.builders import wait_until
from tests.cluster.kube import results_in, small_image

UNTIL_TOLD = "trap 'exit 143' TERM; sleep 600 & wait"


def site(name, container=None, **spec):
    containers = [{"name": "collaborator", **(container or {})}]
    return {"name": name, "podTemplate": {"spec": {"containers": containers, **spec}}}


def mounting(name, container=None, **source):
    mounts = {"volumeMounts": [{"name": "data", "mountPath": "/data"}]}
    return site(name, mounts | (container or {}), volumes=[{"name": "data", **source}])


def shell(script):
    return {"command": ["sh", "-c", script]}


def other(name, script):
    confined = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    usual = {"securityContext": confined, "resources": {"requests": {"cpu": "1m"}}}
    return {"name": name, "image": small_image(), **usual, **shell(script)}


def assert_reported(namespace, *expected):
    """Each is an Event's reason, and the texts of one line of Degraded."""
    started_at = time.monotonic()

    def is_reported(reason, texts):
        lines = namespace.degradation().splitlines()
        is_a_line = any(all(text in line for text in texts) for line in lines)
        return is_a_line and any(r == reason and texts[0] in message for r, message in namespace.events())

    for reason, *texts in expected:
        wait_until(partial(is_reported, reason, texts))
        print(f"{reason} showed within {time.monotonic() - started_at:.0f} s")


@pytest.mark.timeout(600)
def test_pods_that_cannot_start_or_die_are_explained_and_a_deadline_ends_the_run_without_them(
    namespace, tmp_path
):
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
    nowhere = site("b", nodeSelector={"no-such": "node"})
    namespace.federate(
        sites=[
            site("a", {"image": "localhost/absent:1"}),
            nowhere,
            site("c", {"resources": {"requests": {"cpu": "11"}}}),
            mounting("d", persistentVolumeClaim={"claimName": "data"}),
            mounting("e", configMap={"name": "absent"}),
        ]
    )
    assert_reported(
        namespace,
        ("ImagePullFailed", "Site a cannot pull the image localhost/absent:1"),
        ("Unschedulable", "Site b cannot be scheduled", "selector"),
        ("QuotaExceeded", "Site c cannot have a pod", "exceeded quota"),
        ("ClaimUnbound", "Site d waits for the claim data"),
        ("MountFailed", "Site e cannot start its pod", 'configmap "absent" not found'),
    )
    assert namespace.kubectl("fedkeel", "status", "test").stdout.count("Site ") == 5

    beside_a_sidecar = site("c", shell("echo no licence file; exit 1"))
    beside_a_sidecar["podTemplate"]["spec"]["containers"].append(other("proxy", UNTIL_TOLD))
    overflowing = shell(f"head -c 2M /dev/zero >/data/file; {UNTIL_TOLD}")
    namespace.federate(
        sites=[
            "a",
            nowhere,
            beside_a_sidecar,
            site("d", initContainers=[other("unpack", "exit 2")]),
            mounting("e", overflowing, emptyDir={"sizeLimit": "1Mi"}),
        ]
    )
    assert_reported(
        namespace,
        ("Crashed", "Site c exited with code 1 in container collaborator", "no licence file"),
        ("Crashed", "Site d exited with code 2 in container unpack", "-c unpack"),
        ("Evicted", "Site e was evicted from node", '"data" exceeds the limit "1Mi"'),
    )
    wait_until(lambda: len(namespace.read("pods?labelSelector=fedkeel.io/site=c")) > 1)

    namespace.federate(sites=["a", nowhere], participation={"deadlineSeconds": 1})
    namespace.wait_for("Complete")
    fetched = namespace.kubectl("fedkeel", "fetch", "test", "--output", tmp_path)
    for text in (namespace.degradation(), fetched.stderr):
        assert "b gave no update in 2 of 2 rounds" in text
        assert "the site was not connected" in text
    assert len(namespace.degradation().splitlines()) == 1
    model, history = results_in(tmp_path)
    assert model["steps"] == 2
    assert [line["sites"]["b"]["train"]["outcome"] for line in history[1:]] == ["late", "late"]
