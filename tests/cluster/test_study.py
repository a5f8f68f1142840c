"""What happens to a long run: it is watched, scraped, suspended, resumed, renewed and edited."""

import json
import re
from datetime import UTC, datetime, timedelta

import pytest

from fedkeel_operator.manifests import secrets
from tests.builders import ROOT, STATEFUL, wait_until
from tests.cluster.kube import SITES, call, code
from tests.cluster.prometheus import running_prometheus

OF_A = "--selector=fedkeel.io/site=a"
DIGEST_FILE = "/etc/fedkeel/image/digest"


@pytest.mark.timeout(600)
def test_a_long_run_is_watched_suspended_renewed_and_edited(namespace, tmp_path):
    with running_prometheus(namespace.name, by_pod_monitors=True) as prometheus:
        namespace.federate(learner=STATEFUL["learner"] | {"config": {"seconds": 1}}, rounds=9999)
        wait_until(lambda: namespace.status().get("secondsPerRound"))
        watch_through_the_plugin(namespace)
        scrape_for_every_query_of_the_dashboard(namespace, prometheus)
    suspend_and_resume(namespace)
    have_a_certificate_replaced_under_the_running_pod(namespace)
    swap_site_b_for_one_with_newer_code(namespace)
    let_a_round_pass_in_which_the_sites_know_their_image(namespace)

    lines = namespace.fetch(tmp_path)[1][1:]
    counts = [line["sites"]["a"]["train"]["metrics"]["count"] for line in lines]
    assert counts == list(range(1, len(lines) + 1))
    assert (list(lines[0]["sites"]), list(lines[-1]["sites"])) == (["a", "b"], ["a", "c"])
    (pod,) = namespace.get("pods", OF_A)
    digest = pod["status"]["containerStatuses"][0]["imageID"].rpartition("@")[2]
    uses = lines[-1]["software"]
    assert sorted((use["image"], use["sites"]) for use in uses) == [(digest, ["a"]), (digest, ["c"])]
    assert len({use["code"] for use in uses}) == 2


def watch_through_the_plugin(namespace):
    shown = namespace.kubectl("fedkeel", "status", "test").stdout
    for text in ("of 9999", "Time left:", "Now:", "\na ", "\nb "):
        assert text in shown
    context = call("kubectl", "config", "current-context").stdout.strip()
    flags = ("--context", context, "-o", "jsonpath={.kind}")
    assert namespace.kubectl("fedkeel", "status", "test", *flags).stdout == "Federation"
    assert "absent" in namespace.kubectl("fedkeel", "status", "test", "--context=absent", check=False).stderr
    own, every = (namespace.kubectl("fedkeel", "logs", "test", *site).stdout for site in (["b"], []))
    assert "b: Joined" in own
    assert "a: Joined" not in own
    assert "a: Joined" in every
    assert "b joined" in every


def scrape_for_every_query_of_the_dashboard(namespace, prometheus):
    dashboard = json.loads((ROOT / "charts/fedkeel/files/dashboard.json").read_text())
    values = {"$__rate_interval": "30s"}

    def query(expression):
        for name, value in values.items():
            expression = expression.replace(name, value)
        return wait_until(lambda: [r for r in prometheus.query(expression) if r["value"][1] != "NaN"])

    for variable in dashboard["templating"]["list"][1:]:
        series, label = re.fullmatch(r"label_values\((.*), (\w+)\)", variable["query"]).groups()
        values[f"${variable['name']}"] = query(series)[0]["metric"][label]
    assert (values["$namespace"], values["$federation"]) == (namespace.name, "test")
    for panel in dashboard["panels"]:
        for target in panel["targets"]:
            labels = query(target["expr"])[0]["metric"]
            assert set(re.findall(r"{{(\w+)}}", target["legendFormat"])) == labels.keys(), panel["title"]
    query('fedkeel_operator_federation_phase{namespace="$namespace", federation="test", phase="Running"}')
    query('fedkeel_operator_federation_ready{namespace="$namespace", federation="test"} == 1')
    query("fedkeel_rounds_completed > 2")
    phases = query('fedkeel_round_phase_seconds_total{namespace="$namespace"} > 0')
    assert {series["metric"]["phase"] for series in phases} == {"sites", "combine", "commit", "encode"}


def suspend_and_resume(namespace):
    assert "Suspended after round" in namespace.kubectl("fedkeel", "suspend", "test").stdout
    assert namespace.get("jobs,pods") == []
    saved = namespace.status()["round"]
    namespace.kubectl("fedkeel", "resume", "test")
    namespace.wait_for_round(saved + 3)
    assert "Resuming after round" in namespace.kubectl("fedkeel", "logs", "test", "--aggregator").stdout
    assert {"Suspended", "Resumed"} <= dict(namespace.events()).keys()


def have_a_certificate_replaced_under_the_running_pod(namespace):
    (own,), (pod,) = namespace.get("secrets", OF_A), namespace.get("pods", OF_A)
    (authority,) = (
        secrets.read_authority(s) for s in namespace.get("secrets") if "-ca-" in s["metadata"]["name"]
    )
    aged = authority.issue_client("a", datetime.now(UTC) - timedelta(days=2))
    own["stringData"] = {name: content.decode() for name, content in aged.files().items()}
    namespace.kubectl("replace", "--filename=-", given=json.dumps(own))
    wait_until(lambda: secrets.read_certificate(namespace.get("secrets", OF_A)[0]) != aged.certificate)
    # Any change to a pod has its kubelet look at its Secrets now, rather than within a minute or two.
    namespace.kubectl("annotate", name := f"pod/{pod['metadata']['name']}", "look=now")
    wait_until(lambda: "Read a new certificate" in namespace.kubectl("logs", name).stdout)


def swap_site_b_for_one_with_newer_code(namespace):
    namespace.patch(
        "configmap/code", {"data": {"learners.py": code()["data"]["learners.py"] + "NEWER = 1\n"}}
    )
    namespace.patch("federation/test", {"spec": {"collaborators": [{"name": "a"}, {"name": "c"}]}})
    wait_until(lambda: "mix versions of the learner's code" in dict(namespace.events()).get("RunWarning", ""))
    namespace.wait_for_round(namespace.status()["round"] + 1)
    sites = {pod["metadata"]["labels"].get("fedkeel.io/site") for pod in namespace.get("pods")}
    assert sites == {None, "a", "c"}


def let_a_round_pass_in_which_the_sites_know_their_image(namespace):
    for pod in namespace.get("pods", SITES):
        reading = ("exec", "-n", namespace.name, pod["metadata"]["name"], "--", "cat", DIGEST_FILE)
        wait_until(lambda reading=reading: call("kubectl", *reading).stdout)
    # The status lags behind the run, and the round under way may have begun without the digest.
    namespace.wait_for_round(namespace.status()["round"] + 4)
