"""What a platform team does to the operator. Each of these disturbs it, so they run alone."""

import json
import re
import shlex

import pytest

from tests.builders import STATEFUL, wait_until
from tests.cluster.kube import (
    HELD,
    RELEASE,
    SYSTEM,
    TIMEOUT,
    call,
    helm_install,
    restricted_namespace,
    small_image,
)
from tests.cluster.nodes import on_first_node
from tests.cluster.undisturbed import assert_as_if_undisturbed, tensors_in

pytestmark = [pytest.mark.alone, pytest.mark.timeout(600)]
OPERATOR = f"deployment/{RELEASE}-operator"
NEXT = "registry.example/fedkeel:next"


def operator_pod(system):
    (pod,) = [pod for pod in system.get("pods") if "deletionTimestamp" not in pod["metadata"]]
    return pod


def from_operator(system, path):
    address = f"/api/v1/namespaces/{SYSTEM}/pods/{operator_pod(system)['metadata']['name']}:8080/proxy/{path}"
    return call("kubectl", "get", "--raw", address, check=False)


def count(page, pattern):
    return sum(float(line.rpartition(" ")[2]) for line in page.splitlines() if re.match(pattern, line))


@pytest.fixture
def restored_chart():
    yield
    helm_install()


def test_an_upgrade_from_the_first_release_restarts_no_training_pod_and_reaches_new_federations(
    system, namespace, tmp_path, restored_chart
):
    call("helm", "uninstall", RELEASE, f"--namespace={SYSTEM}", "--wait")
    call("kubectl", "delete", "crd", "federations.fedkeel.io")
    helm_install(chart="build/release/charts/fedkeel")
    released = operator_pod(system)["spec"]["containers"][0]["image"]
    assert released != small_image()
    sites = [{"name": "a", "config": HELD}, "b"]
    namespace.federate(**STATEFUL, sites=sites, rounds=3, image=released)
    namespace.wait_for_round(1)
    pods = namespace.uids("pods")
    on_first_node("ctr", "-n", "k8s.io", "images", "tag", "--force", small_image(), NEXT)
    values = "imageRegistry=registry.example,image.tag=next,imagePullSecrets[0].name=pull,logFormat=json"
    helm_install(f"--set={values},defaultResources.aggregator.limits.memory=2Gi")
    assert "runId" in call("kubectl", "get", "crd/federations.fedkeel.io", "-o=json").stdout
    wait_until(lambda: "Stalled" in [condition["type"] for condition in namespace.status()["conditions"]])

    namespace.kubectl(
        "create", "secret", "docker-registry", "pull", "--docker-username=u", "--docker-password=p"
    )
    namespace.let_go("fedkeel.io/site=a")
    namespace.federate(name="new", sites="a", image=NEXT)
    for name in ("test", "new"):
        namespace.wait_for("Complete", name)
    assert namespace.uids("pods", "--selector=fedkeel.io/federation=test") == pods
    new = [pod["spec"] for pod in namespace.get("pods", "--selector=fedkeel.io/federation=new")]
    assert [(p["imagePullSecrets"], p["containers"][0]["image"]) for p in new] == [
        ([{"name": "pull"}], NEXT)
    ] * 2
    assert {p["containers"][0]["name"]: p["containers"][0]["resources"].get("limits") for p in new} == {
        "aggregator": {"memory": "2Gi"},
        "collaborator": None,
    }
    logs = namespace.kubectl("fedkeel", "logs", "new", "a").stdout + system.kubectl("logs", OPERATOR).stdout
    lines = [json.loads(line) for line in logs.splitlines() if line.startswith("{")]
    assert {("new", "a", 2), ("new", None, 2)} <= {
        (x.get("federation"), x.get("site"), x.get("round")) for x in lines
    }

    # The Jobs that this operator makes have to work with the images that the run began with.
    namespace.patch("federation/test", {"spec": {"rounds": 4}})
    namespace.fetch(tmp_path, "test", "--wait")
    # The files' metadata differs, because the first release does not record the order of the tensors.
    assert_as_if_undisturbed(tmp_path, tensors_in, **STATEFUL, rounds=4)
    later = namespace.get("pods", "--selector=fedkeel.io/federation=test")
    assert {pod["spec"]["containers"][0]["image"] for pod in later} == {released}


@pytest.mark.slow(
    *(
        f"operator/fedkeel_operator/controller/{name}.py"
        for name in ("__main__", "api", "health", "resync", "server", "workers")
    ),
    "charts/fedkeel/templates/deployment.yaml",
)
def test_an_idle_operator_writes_nothing_and_one_cut_off_for_a_minute_recovers(system, namespace):
    namespace.federate(config=HELD, sites="a")
    wait_until(lambda: namespace.status().get("message") == "Round 2 of 2: waiting for results from a")
    wait_until(lambda: "fedkeel.io/image-reminder" in json.dumps(namespace.read("pods")))

    def calls():
        page = wait_until(lambda: from_operator(system, "metrics").stdout)
        return [
            count(page, p)
            for p in (
                "fedkeel_operator_reconciles_total",
                r'fedkeel_operator_api_requests_total.*method="(?!GET)',
            )
        ]

    # Earlier tests' namespaces may still be going, and with them their Federations.
    wait_until(
        lambda: len(json.loads(call("kubectl", "get", "federations", "-A", "-o=json").stdout)["items"]) == 1
    )
    passes = calls()[0]
    passes, writes = wait_until(lambda: (now := calls())[0] > passes and now)
    wait_until(lambda: calls()[0] >= passes + 2)
    assert calls()[1] == writes > 0

    rule = shlex.split(
        f"INPUT --source {operator_pod(system)['status']['podIP']} -p tcp --dport 6443 -j DROP"
    )
    on_first_node("iptables", "--insert", *rule)
    try:
        namespace.let_go()
        namespace.federate(name="meanwhile", sites="a")
        wait_until(lambda: "ServiceUnavailable" in from_operator(system, "healthz").stderr)
        assert (namespace.status()["round"], namespace.status("meanwhile")["observedGeneration"]) == (1, 0)
    finally:
        on_first_node("iptables", "--delete", *rule)
    for name in ("test", "meanwhile"):
        namespace.wait_for("Complete", name)
    wait_until(lambda: from_operator(system, "healthz").stdout == "ok")


def test_with_roles_alone_it_works_and_its_namespace_deletes_once_it_is_gone(system, restored_chart):
    call("helm", "uninstall", RELEASE, f"--namespace={SYSTEM}", "--wait")
    with restricted_namespace() as own, restricted_namespace() as other:
        other.federate(image="INVALID")
        own.kubectl("create", "rolebinding", "admin", "--clusterrole=cluster-admin", "--user=tenant")
        values = f"--set=watchNamespaces={{{own.name}}},crd.install=false"
        helm_install(values, "--kube-as-user=tenant", namespace=own.name)
        own.federate(sites="a")
        own.wait_for("Complete")
        assert not re.search(" (ERROR|WARNING) ", own.kubectl("logs", OPERATOR).stdout)
        assert other.status()["observedGeneration"] == 0
        own.kubectl("delete", OPERATOR, "--cascade=foreground")
        call("kubectl", "delete", "namespace", own.name, TIMEOUT)
