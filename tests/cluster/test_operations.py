"""What a user does to a run: suspend it, edit it, keep or reclaim it, and continue it."""

import json
import os
import subprocess

import pytest

from tests.builders import STATEFUL, wait_until
from tests.cluster.kube import TIMEOUT, call
from tests.cluster.test_lifecycle import AGGREGATOR, fetch, uids
from tests.s3 import running_s3

SLOW = {"learner": STATEFUL["learner"] | {"config": {"seconds": 0.2}}}


def patch(namespace, **spec):
    namespace.kubectl("patch", "federation/test", "--type=merge", "-p", json.dumps({"spec": spec}))
    generation = namespace.get("federation", "test")["metadata"]["generation"]
    wait_until(lambda: namespace.status()["observedGeneration"] == generation)


def history(namespace, folder, name="test"):
    fetch(namespace, folder, name)
    return [json.loads(line) for line in (folder / "history.jsonl").read_text().splitlines()]


def test_a_run_is_suspended_resumed_edited_and_watched_through_the_plugin(namespace, tmp_path):
    namespace.federate(**SLOW, rounds=9999)
    wait_until(lambda: namespace.status().get("secondsPerRound"))
    shown = namespace.kubectl("fedkeel", "status", "test").stdout
    assert all(text in shown for text in ("of 9999", "Time left:", "Now:", "\na ", "\nb ")), shown
    context = call("kubectl", "config", "current-context").stdout.strip()
    assert (
        namespace.kubectl("fedkeel", "status", "test", "--context", context, "-o", "jsonpath={.kind}").stdout
        == "Federation"
    )
    assert "absent" in namespace.kubectl("fedkeel", "status", "test", "--context=absent", check=False).stderr
    own, every = (namespace.kubectl("fedkeel", "logs", "test", *site).stdout for site in (["b"], []))
    assert ("b: Joined" in own, "a: Joined" in own, "a: Joined" in every, "b joined" in every) == (
        True,
        False,
        True,
        True,
    )

    assert "Suspended after round" in namespace.kubectl("fedkeel", "suspend", "test").stdout
    assert namespace.get("jobs,pods") == []
    saved = namespace.status()["round"]
    memory = {"spec": {"containers": [{"name": "collaborator", "resources": {"limits": {"memory": "1Gi"}}}]}}
    namespace.kubectl("fedkeel", "resume", "test")
    wait_until(lambda: namespace.status()["round"] > saved + 5)
    assert "Resuming after round" in namespace.kubectl("fedkeel", "logs", "test", "--aggregator").stdout

    patch(namespace, collaborators=[{"name": "a", "podTemplate": memory}, {"name": "c"}])
    wait_until(
        lambda: (
            {s["name"]: s.get("lastTask") for s in namespace.status()["collaborators"]["sites"]}.get("c")
            in ("train", "evaluate")
        )
    )
    edited = namespace.status()["round"]
    wait_until(lambda: namespace.status()["round"] > edited)
    assert {pod["metadata"]["labels"].get("fedkeel.io/site") for pod in namespace.get("pods")} == {
        None,
        "a",
        "c",
    }
    lines = history(namespace, tmp_path)[1:]
    assert [line["sites"]["a"]["train"]["metrics"]["count"] for line in lines] == list(
        range(1, len(lines) + 1)
    )
    assert (list(lines[0]["sites"]), list(lines[-1]["sites"])) == (["a", "b"], ["a", "c"])
    assert {"Suspended", "Resumed"} <= dict(namespace.events()).keys()


def test_a_failed_run_is_resumed_after_its_code_is_fixed(namespace):
    namespace.federate("mine:build", sites="a")
    namespace.wait_for("Failed")
    fix = {"data": {"mine.py": "from learners import Counter as build"}}
    namespace.kubectl("patch", "configmap/code", "--type=merge", "-p", json.dumps(fix))
    namespace.kubectl("fedkeel", "resume", "test")
    namespace.wait_for("Complete")
    assert "raise spec.rounds" in namespace.kubectl("fedkeel", "resume", "test").stdout


def test_a_ttl_removes_the_pods_and_the_reclaim_policy_the_claims(namespace, tmp_path):
    namespace.federate(**STATEFUL, sites="a")
    namespace.wait_for("Complete")
    namespace.ended_pods()
    ended, jobs = namespace.status()["conditions"], uids(namespace, "jobs")
    patch(namespace, ttlSecondsAfterFinished=3600, storage={"reclaimPolicy": "Delete"})
    assert uids(namespace, "jobs") == jobs
    patch(namespace, ttlSecondsAfterFinished=1)
    wait_until(lambda: not namespace.get("jobs,pods,services"))
    namespace.wait_for("Complete")
    assert [c["lastTransitionTime"] for c in namespace.status()["conditions"]] == [
        c["lastTransitionTime"] for c in ended
    ]
    assert (fetch(namespace, tmp_path)[1], len(namespace.get("pvc"))) == ([0, 1, 2], 2)
    namespace.kubectl("delete", "federation", "test")
    wait_until(lambda: not namespace.get("pvc"))


def test_an_existing_claim_continues_an_earlier_run_with_its_sites_state(namespace, tmp_path):
    namespace.federate(**SLOW, sites="a", rounds=9999, storage={"reclaimPolicy": "Delete"})
    wait_until(lambda: namespace.status().get("round", 0) >= 2)
    storage = {"existingClaim": namespace.status()["storage"]["claimName"]}
    namespace.federate(**SLOW, sites="a", rounds=9999, name="next", storage=storage)
    wait_until(lambda: "Federation test is using claim" in namespace.status("next").get("message", ""))
    namespace.kubectl("fedkeel", "suspend", "test")
    first = wait_until(lambda: namespace.status("next")["round"])
    namespace.kubectl("delete", "federation", "test", "--cascade=foreground", TIMEOUT)
    wait_until(lambda: namespace.status("next")["round"] > first)
    namespace.kubectl("delete", "federation", "next", "--cascade=foreground", TIMEOUT)
    counts = [line["train"].get("count", 0) for line in history(namespace, tmp_path, "next")]
    assert (first >= 2, counts, len(namespace.get("pvc"))) == (True, list(range(len(counts))), 2)


def test_deleted_children_come_back(namespace):
    namespace.federate(**SLOW, sites="a", rounds=9999)
    namespace.wait_for("Ready")
    ours = "--selector=app.kubernetes.io/component in (aggregator,collaborator)"

    def children():
        found = namespace.get("services,networkpolicies,secrets,configmaps,jobs", ours)
        return {
            (c["kind"], c["metadata"]["name"]): c["metadata"]["uid"]
            for c in found
            if "-ca-" not in c["metadata"]["name"]
        }

    before = children()
    namespace.kubectl("delete", *(f"{kind}/{name}" for kind, name in before))
    wait_until(lambda: (now := children()).keys() == before.keys() and not now.items() & before.items())
    round = namespace.status()["round"]
    wait_until(lambda: namespace.status()["round"] > round + 5)


@pytest.fixture
def s3(tmp_path_factory):
    """On the address at which pods reach this machine: the one-node cluster's bridge, or kind's gateway."""
    host = "10.244.0.1"
    if (
        not os.environ.get("ONENODE_STATE")
        or subprocess.run(["ip", "link", "show", "cni0"], capture_output=True).returncode
    ):
        (network,) = json.loads(call("docker", "network", "inspect", "kind").stdout)
        host = next(c["Gateway"] for c in network["IPAM"]["Config"] if "." in c.get("Gateway", ""))
    with running_s3(tmp_path_factory.mktemp("s3"), host) as server:
        yield server


def test_a_run_on_s3_needs_no_claim_and_is_fetched_while_running_finished_and_deleted(
    namespace, s3, tmp_path
):
    storage = {"url": "s3://runs/team/", "secretName": "s3"}
    namespace.federate(config={"holdAt": 2, "gate": "/tmp"}, sites="a", rounds=3, storage=storage)
    assert 'secret "s3" not found' in wait_until(lambda: dict(namespace.events()).get("ContainerNotCreated"))
    namespace.apply(
        {"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "s3"}, "stringData": s3.environment()}
    )
    wait_until(lambda: namespace.status().get("round") == 1)
    assert fetch(namespace, tmp_path)[0]["steps"] == 1
    namespace.kubectl("delete", "pods", AGGREGATOR, "--force", "--grace-period=0")
    (site,) = namespace.get("pods", "--selector=fedkeel.io/site")
    call("kubectl", "exec", "-n", namespace.name, site["metadata"]["name"], "--", "touch", "/tmp/go")
    namespace.wait_for("Complete")
    uid = namespace.get("federation", "test")["metadata"]["uid"]
    assert (namespace.status()["storage"], namespace.get("pvc")) == (
        {"url": f"s3://runs/team/test-{uid}"},
        [],
    )
    assert fetch(namespace, tmp_path / "finished")[1] == [0, 1, 2, 3]
    namespace.kubectl("delete", "federation", "test", "--cascade=foreground", TIMEOUT)
    assert fetch(namespace, tmp_path / "deleted")[0]["w"].tolist() == [3, 3, 3]
