import json

import pytest
from safetensors.numpy import load_file

from fedkeel.process import Exit
from tests.builders import manifest, wait_until
from tests.cluster.kube import TIMEOUT, call

HELD = {"holdAt": 2, "gate": "/tmp"}
DELETE = {"$patch": "delete"}
SITES = "--selector=app.kubernetes.io/component=collaborator"
AGGREGATOR = "--selector=app.kubernetes.io/component=aggregator"


def fetch(namespace, folder, name="test"):
    namespace.kubectl("fedkeel", "fetch", name, "--output", folder)
    rounds = [json.loads(line)["round"] for line in (folder / "history.jsonl").read_text().splitlines()]
    return load_file(folder / "last.safetensors"), rounds


def uids(namespace, *query):
    return [found["metadata"]["uid"] for found in namespace.get(*query)]


def let_go(namespace, name="test"):
    for pod in namespace.get(
        "pods", f"{SITES},fedkeel.io/federation={name}", "--field-selector=status.phase=Running"
    ):
        call("kubectl", "exec", "-n", namespace.name, pod["metadata"]["name"], "--", "touch", "/tmp/go")


@pytest.mark.alone
def test_a_run_outlives_its_aggregators_pod_and_the_operator(system, namespace, tmp_path):
    namespace.federate(config=HELD, rounds=3)
    wait_until(lambda: namespace.status().get("message") == "Round 2 of 3: waiting for results from a, b")
    namespace.wait_for("Ready")
    assert fetch(namespace, tmp_path)[0]["steps"] == 1
    jobs, (evicted,) = uids(namespace, "jobs", SITES), uids(namespace, "jobs", AGGREGATOR)
    namespace.kubectl("delete", "pods", AGGREGATOR)
    # Replacing the Job spares it the Job controller's growing delay.
    wait_until(lambda: evicted not in uids(namespace, "jobs", AGGREGATOR))
    namespace.kubectl("delete", "service", "test-aggregator")
    system.kubectl("delete", "pods", "--all")
    let_go(namespace)
    namespace.wait_for("Complete")
    model, rounds = fetch(namespace, tmp_path)
    assert (model["w"].tolist(), rounds) == ([3, 3, 3], [0, 1, 2, 3])
    assert uids(namespace, "jobs", SITES) == jobs


def test_raising_rounds_continues_with_site_state_and_results_outlive_the_federation(namespace, tmp_path):
    name = "0.a-long-name-with-dots-".ljust(63, "x")
    options = {"name": name, "learner": {"stateStorage": {}}, "sites": ["s" * 63]}
    namespace.federate("learners:Noisy", rounds=1, **options)
    namespace.wait_for("Complete", name)
    namespace.federate("learners:Noisy", rounds=3, **options)
    namespace.kubectl("fedkeel", "fetch", name, "--wait", "--output", tmp_path)
    assert namespace.status(name)["round"] == 3
    assert len(namespace.get("configmaps", "--selector=fedkeel.io/federation")) == 1
    namespace.kubectl("delete", "federation", name, "--cascade=foreground", TIMEOUT)
    wait_until(lambda: not namespace.get("jobs,pods,services,secrets,networkpolicies"))
    model, rounds = fetch(namespace, tmp_path, name)
    assert (model["steps"], rounds) == (3, [0, 1, 2, 3])


def test_waiting_ends_if_the_aggregators_job_has_failed_and_earlier_results_are_named(namespace, tmp_path):
    container = {"name": "aggregator", "command": ["sh", "-c", f"exit {Exit.FATAL:d}"]}
    namespace.federate(sites="a", aggregator={"podTemplate": {"spec": {"containers": [container]}}})
    (tmp_path / "history.jsonl").write_text("earlier")
    for flags, words in ((["--wait"], "Job of the aggregator has failed"), ([], "holds is from before")):
        done = namespace.kubectl("fedkeel", "fetch", "test", "--output", tmp_path, *flags, check=False)
        assert (done.returncode, words in done.stderr) == (1, True)
    assert (tmp_path / "history.jsonl").read_text() == "earlier"


def test_a_learner_that_raises_fails_the_federation_and_every_pod_ends(namespace, tmp_path):
    namespace.federate("learners:Faulty", {"fault": "raise"})
    (tmp_path / "store").mkdir()
    done = namespace.kubectl("fedkeel", "fetch", "test", "--wait", "--output", tmp_path, check=False)
    assert (done.returncode, "holds a local run" in done.stderr) == (1, True)
    assert f"Failed: {(tmp_path / 'run-failure.txt').read_text()}" in done.stderr
    assert fetch(namespace, tmp_path)[0]["steps"] == 0
    namespace.wait_for("Failed")
    assert "a and 1 more failed 3 attempts: KeyError: 'no column" in namespace.status()["message"]
    assert len(namespace.ended_pods()) == 3
    assert {"TaskFailed", "Failed"} <= {reason for reason, _ in namespace.events()}
    assert 'learners.py", line' in namespace.kubectl("logs", SITES, "--tail=-1").stdout


def test_a_refused_pod_template_is_reported_and_can_be_fixed(namespace):
    def sites(field):
        return [
            "a",
            {"name": "b", "podTemplate": {"spec": {"containers": [{"name": "collaborator", field: {}}]}}},
        ]

    namespace.federate(sites=sites("resorces"))
    message = wait_until(lambda: dict(namespace.events()).get("ChildRefused"))
    assert "Cannot start site b" in message
    assert "resorces" in message
    namespace.federate(sites=sites("resources"))
    namespace.wait_for("Complete")


def test_a_run_that_fails_with_a_site_unreachable_still_ends_its_pods(namespace, tmp_path):
    nowhere = {"name": "b", "podTemplate": {"spec": {"nodeSelector": {"no-such": "node"}}}}
    namespace.federate("absent:build", sites=["a", nowhere])
    namespace.wait_for("Failed")
    assert "there is no module 'absent'" in namespace.status()["message"]
    assert len(namespace.ended_pods()) == 2
    refusal = namespace.kubectl("fedkeel", "fetch", "test", "--output", tmp_path, check=False)
    assert (refusal.returncode, "no model has been committed yet" in refusal.stderr) == (1, True)


def test_a_typo_in_mid_run_stops_nothing(namespace):
    namespace.federate(config=HELD)
    namespace.wait_for("Ready")
    pods = uids(namespace, "pods")
    namespace.federate(config=HELD, aggregator={"podTemplate": {"spec": {"nodeSelectr": {}}}})
    wait_until(lambda: "nodeSelectr" in namespace.status()["message"])
    assert uids(namespace, "pods") == pods


def test_a_federation_does_not_inherit_the_outcome_of_the_one_it_replaces(namespace):
    namespace.federate()
    namespace.wait_for("Complete")
    replacement = json.dumps(manifest(rounds=50))
    namespace.kubectl("replace", "--force", "--cascade=orphan", "--filename=-", given=replacement)
    wait_until(namespace.status)
    assert (namespace.status()["phase"], namespace.status()["round"]) == ("Pending", 0)


def test_a_lost_claim_is_reported_rather_than_retrained(namespace, tmp_path):
    namespace.federate()
    namespace.wait_for("Complete")
    namespace.ended_pods()
    namespace.kubectl("delete", "jobs,pvc", "--all", TIMEOUT)
    assert "is deleted" in namespace.kubectl("fedkeel", "fetch", "test", "-o", tmp_path, check=False).stderr
    namespace.federate(rounds=3)
    assert "which held round 2, is gone" in wait_until(lambda: dict(namespace.events()).get("ResultsLost"))
    assert namespace.get("jobs,pvc") == []


def test_fetch_follows_the_aggregators_latest_image_and_template(namespace, tmp_path):
    namespace.federate(aggregator={"image": "INVALID"})
    wait_until(lambda: [c for c in namespace.get("pvc") if c["status"]["phase"] == "Bound"])
    assert "INVALID" in namespace.kubectl("fedkeel", "fetch", "test", "-o", tmp_path, check=False).stderr
    container = {"name": "aggregator", "resources": {"limits": {"memory": "1Gi"}}}
    spec = {"containers": [container], "securityContext": {"runAsUser": DELETE, "runAsGroup": DELETE}}
    namespace.federate(aggregator={"podTemplate": {"spec": spec}})
    namespace.wait_for("Complete")
    assert (
        "runAsUser"
        not in namespace.get("job", "test-aggregator")["spec"]["template"]["spec"]["securityContext"]
    )
    namespace.kubectl("delete", "federation", "test", "--cascade=foreground", TIMEOUT)
    namespace.kubectl("create", "quota", "limits", "--hard=limits.memory=10Gi")
    wait_until(lambda: namespace.get("quota", "limits")["status"].get("used"))
    assert fetch(namespace, tmp_path)[0]["steps"] == 2


def test_a_custom_rule_runs_in_the_aggregators_pod(namespace, tmp_path):
    namespace.federate(aggregation={"method": "Custom", "entrypoint": "learners:add_history"}, rounds=3)
    namespace.wait_for("Complete")
    assert fetch(namespace, tmp_path)[0]["w"].tolist() == [13, 13, 13]


def test_somebody_elses_service_is_left_alone(namespace):
    namespace.kubectl("create", "service", "clusterip", "test-aggregator", "--tcp=80")
    before = namespace.get("service", "test-aggregator")
    namespace.federate()
    assert "exists and is not this Federation's" in wait_until(lambda: namespace.status().get("message"))
    assert namespace.get("service", "test-aggregator") == before
