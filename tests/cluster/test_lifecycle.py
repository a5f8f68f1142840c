import json

from safetensors.numpy import load_file

from tests.builders import wait_until
from tests.cluster.kube import TIMEOUT, call

HELD = {"holdAt": 2, "gate": "/tmp"}
SITES = "--selector=app.kubernetes.io/component=collaborator"
AGGREGATOR = "--selector=app.kubernetes.io/component=aggregator"


def fetch(namespace, folder, name="test"):
    namespace.kubectl("fedkeel", "fetch", name, "--output", folder)
    rounds = [json.loads(line)["round"] for line in (folder / "history.jsonl").read_text().splitlines()]
    return load_file(folder / "last.safetensors"), rounds


def let_go(namespace):
    for pod in namespace.get("pods", SITES, "--field-selector=status.phase=Running"):
        call("kubectl", "exec", "-n", namespace.name, pod["metadata"]["name"], "--", "touch", "/tmp/go")


def test_a_run_outlives_its_aggregators_pod_and_the_operator(system, namespace, tmp_path):
    namespace.federate(config=HELD, rounds=3)
    wait_until(lambda: namespace.status().get("message") == "Round 2 of 3: waiting for results from a, b")
    namespace.wait_for("Ready")
    assert fetch(namespace, tmp_path)[0]["steps"] == 1
    jobs = [job["metadata"]["uid"] for job in namespace.get("jobs")]
    namespace.kubectl("delete", "pods", AGGREGATOR)
    namespace.kubectl("delete", "service", "test-aggregator")
    system.kubectl("delete", "pods", "--all")
    let_go(namespace)
    namespace.wait_for("Complete")
    model, rounds = fetch(namespace, tmp_path)
    assert (model["w"].tolist(), rounds) == ([3, 3, 3], [0, 1, 2, 3])
    assert [job["metadata"]["uid"] for job in namespace.get("jobs")] == jobs


def test_raising_rounds_continues_with_site_state_and_results_outlive_the_federation(namespace, tmp_path):
    name = "0.a-long-name-with-dots-".ljust(63, "x")
    options = {"name": name, "learner": {"stateStorage": {}}, "sites": ["s" * 63]}
    namespace.federate("learners:Noisy", rounds=1, **options)
    namespace.wait_for("Complete", name)
    namespace.federate("learners:Noisy", rounds=3, **options)
    namespace.wait_for("Complete", name)
    assert namespace.status(name)["round"] == 3
    assert len(namespace.get("configmaps", "--selector=fedkeel.io/federation")) == 1
    namespace.kubectl("delete", "federation", name, "--cascade=foreground", TIMEOUT)
    wait_until(lambda: not namespace.get("jobs,pods,services,secrets,networkpolicies"))
    model, rounds = fetch(namespace, tmp_path, name)
    assert (model["steps"], rounds) == (3, [0, 1, 2, 3])


def test_a_learner_that_raises_fails_the_federation_and_every_pod_ends(namespace):
    namespace.federate("learners:Faulty", {"fault": "raise"})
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


def test_somebody_elses_service_is_left_alone(namespace):
    namespace.kubectl("create", "service", "clusterip", "test-aggregator", "--tcp=80")
    before = namespace.get("service", "test-aggregator")
    namespace.federate()
    assert "exists and is not this Federation's" in wait_until(lambda: namespace.status().get("message"))
    assert namespace.get("service", "test-aggregator") == before
