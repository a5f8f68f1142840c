"""One site trains with DDP on two pods, which lie on two nodes."""

import json
from pathlib import Path

import pytest

from tests.builders import manifest, wait_until
from tests.cluster.kube import call
from tests.cluster.nodes import worker

ONE_POD_A_NODE = {
    "spec": {
        "tolerations": [{"key": "fedkeel.io/test", "operator": "Exists"}],
        "topologySpreadConstraints": [
            {
                "maxSkew": 1,
                "topologyKey": "kubernetes.io/hostname",
                "whenUnsatisfiable": "DoNotSchedule",
                "labelSelector": {"matchLabels": {"fedkeel.io/site": "a"}},
                "matchLabelKeys": ["fedkeel.io/federation"],
            }
        ],
        "containers": [{"name": "collaborator", "env": [{"name": "OMP_NUM_THREADS", "value": "1"}]}],
    }
}


def federate(namespace, name, command, config=None, template=ONE_POD_A_NODE, **options):
    script = {"train.py": Path(__file__).with_name("ddp_script.py").read_text()}
    namespace.apply({"apiVersion": "v1", "kind": "ConfigMap", "metadata": {"name": "code"}, "data": script})
    learner = {
        "command": command,
        "code": {"configMap": "code"},
        "config": config or {},
        "stateStorage": {},
        "podTemplate": template,
    }
    namespace.apply(manifest(name, [{"name": "a", "pods": 2}], learner, **{"rounds": 3, **options}))


def running_pod(namespace, name, which):
    selector = f"fedkeel.io/federation={name},fedkeel.io/pod={which}"
    query = f"pods?labelSelector={selector}&fieldSelector=status.phase=Running"
    (pod,) = wait_until(lambda: namespace.read(query))
    return pod


@pytest.mark.slow(
    "operator/**/*.py",
    "runtime/fedkeel/scripts/**/*.py",
    "runtime/fedkeel/cli/*.py",
    "runtime/fedkeel/collaborator/other_pod.py",
    "tests/cluster/ddp_script.py",
)
@pytest.mark.timeout(600)
@pytest.mark.usefixtures("second_node")
def test_a_site_that_loses_one_of_two_pods_says_which_and_ends_in_the_same_tensors(namespace, tmp_path):
    federate(namespace, "killed", ["torchrun", "train.py"], {"holdAt": [2]})
    # With one process a pod, the same script needs no launcher.
    federate(namespace, "calm", ["python", "train.py"])
    first = running_pod(namespace, "killed", "first")
    other = running_pod(namespace, "killed", "other")
    assert [pod["spec"]["nodeName"] for pod in (first, other)].count(worker()) == 1
    assert "secretName" not in json.dumps(other["spec"])
    first_name = first["metadata"]["name"]
    wait_until(lambda: "Holding round 2" in namespace.kubectl("logs", first_name).stdout, 300)

    namespace.kubectl("delete", "pod", other["metadata"]["name"], "--force", "--grace-period=0")
    wait_until(lambda: "a failed at training in round 2" in namespace.degradation("killed"))
    assert other["spec"]["hostname"] in namespace.degradation("killed")
    call("kubectl", "exec", "-n", namespace.name, first_name, "--", "touch", "/tmp/go-2")

    for name in ("killed", "calm"):
        namespace.wait_for("Complete", name)
    pods = namespace.ended_pods()
    assert {pod["status"]["phase"] for pod in pods} == {"Succeeded"}
    assert len(pods) == 6
    assert first["metadata"]["uid"] in [pod["metadata"]["uid"] for pod in pods]
    logged = namespace.kubectl("fedkeel", "logs", "killed", "a").stdout
    assert f"[pod/{first_name}/collaborator] Holding round 2" in logged
    for name in ("killed", "calm"):
        namespace.fetch(tmp_path / name, name)
    assert (tmp_path / "killed/last.safetensors").read_bytes() == (
        tmp_path / "calm/last.safetensors"
    ).read_bytes()


@pytest.mark.slow("operator/**/*.py", "runtime/fedkeel/scripts/pods/*.py")
def test_the_status_says_so_if_a_sites_pods_cannot_reach_each_other(namespace):
    without_dns = {"spec": {"dnsPolicy": "None", "dnsConfig": {"nameservers": ["127.0.0.1"]}}}
    federate(namespace, "test", ["python", "train.py"], template=without_dns)
    wait_until(lambda: "Site a has pods that cannot reach each other" in namespace.degradation(), 150)
    assert "cannot reach each other" in namespace.status()["message"]
