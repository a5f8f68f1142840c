"""What a platform team does to the operator. Each of these disturbs it, so they run alone."""

import json
import re
import shlex
import shutil

import pytest

from tests.builders import ROOT, wait_until
from tests.cluster.kube import RELEASE, SYSTEM, TIMEOUT, call, helm_install, restricted_namespace
from tests.cluster.test_lifecycle import HELD, let_go, uids

pytestmark = [pytest.mark.alone, pytest.mark.timeout(600)]
OPERATOR = f"deployment/{RELEASE}-operator"


def on_node(*command):
    """In the one-node cluster the tests are on the node already. kind's node is a container."""
    is_kind = "kind" in call("kubectl", "config", "current-context").stdout
    return call(*(("docker", "exec", "fedkeel-control-plane") if is_kind else ()), *command)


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


def test_an_upgrade_restarts_no_training_pod_and_reaches_new_federations(
    system, namespace, tmp_path, restored_chart
):
    namespace.federate(config=HELD, rounds=3)
    wait_until(lambda: namespace.status().get("round") == 1)
    pods, old = uids(namespace, "pods"), operator_pod(system)["spec"]["containers"][0]["image"]
    on_node("ctr", "-n", "k8s.io", "images", "tag", "--force", old, "registry.example/fedkeel:next")
    chart = shutil.copytree(ROOT / "charts/fedkeel", tmp_path / "chart")
    (chart / "templates/crd.yaml").write_text(
        (chart / "templates/crd.yaml").read_text().replace("- fed\n", "- feds\n")
    )
    values = "imageRegistry=registry.example,image.tag=next,imagePullSecrets[0].name=pull,logFormat=json"
    helm_install(f"--set={values},defaultResources.aggregator.limits.memory=2Gi", chart=chart)
    assert (
        call("kubectl", "get", "crd/federations.fedkeel.io", "-o=jsonpath={.spec.names.shortNames[0]}").stdout
        == "feds"
    )

    namespace.kubectl(
        "create", "secret", "docker-registry", "pull", "--docker-username=u", "--docker-password=p"
    )
    namespace.federate(name="new", sites="a")
    let_go(namespace, "test")
    for name in ("test", "new"):
        namespace.wait_for("Complete", name)
    assert uids(namespace, "pods", "--selector=fedkeel.io/federation=test") == pods
    new = [pod["spec"] for pod in namespace.get("pods", "--selector=fedkeel.io/federation=new")]
    assert [(p["imagePullSecrets"], p["containers"][0]["image"]) for p in new] == [
        ([{"name": "pull"}], "registry.example/fedkeel:next")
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


def test_an_idle_operator_writes_nothing_and_one_cut_off_for_a_minute_recovers(system, namespace):
    namespace.federate(config=HELD, sites="a")
    wait_until(lambda: namespace.status().get("message") == "Round 2 of 2: waiting for results from a")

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
    on_node("iptables", "--insert", *rule)
    try:
        let_go(namespace)
        namespace.federate(name="meanwhile", sites="a")
        wait_until(lambda: "ServiceUnavailable" in from_operator(system, "healthz").stderr)
        assert (namespace.status()["round"], namespace.status("meanwhile")) == (1, {})
    finally:
        on_node("iptables", "--delete", *rule)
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
        own.federate(
            image=own.get("deployments")[0]["spec"]["template"]["spec"]["containers"][0]["image"], sites="a"
        )
        own.wait_for("Complete")
        assert not re.search(" (ERROR|WARNING) ", own.kubectl("logs", OPERATOR).stdout)
        assert other.status() == {}
        own.kubectl("delete", OPERATOR, "--cascade=foreground")
        call("kubectl", "delete", "namespace", own.name, TIMEOUT)
