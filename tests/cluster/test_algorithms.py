"""The same manifest gives the same model as pods and as local processes."""

import base64
import json
import shutil
import sys

import numpy as np
import pytest
from safetensors.numpy import load_file, save

from tests.builders import ROOT, assert_identical, manifest, wait_until
from tests.cluster.kube import call

START = save({"w": np.linspace(-1, 1, 500, dtype=np.float32), "steps": np.array(10)})
SPECS = {
    "codecs": {
        "sites": [{"name": "s", "replicas": 3}],
        "initialModel": {"url": "start.safetensors"},
        "compression": {"upload": {"codec": "SKC"}, "download": {"codec": "EDEN", "bits": 2}},
        "aggregation": {"method": "Krum", "byzantine": 0, "selected": 2, "optimizer": {"name": "Yogi"}},
    },
    "participation": {
        "sites": [{"name": "s", "replicas": 3}],
        "participation": {
            "sampleFraction": 0.5,
            "groups": [{"name": "testers", "fraction": 0.4, "tasks": ["Evaluate"]}],
        },
        "evaluation": {"everyRounds": 2, "patience": 1, "locallyTuned": True},
        "aggregation": {"method": "Median", "optimizer": {"momentum": 0.5}},
    },
}


def results(folder):
    lines = [json.loads(line) for line in (folder / "history.jsonl").read_text().splitlines()]
    return load_file(folder / "last.safetensors"), [line["sites"] for line in lines]


@pytest.mark.parametrize("name", SPECS)
def test_the_cluster_and_the_laptop_agree(namespace, tmp_path, name):
    options = {"rounds": 6, **SPECS[name]}
    # Error feedback brings its claims by itself.
    learner = {} if "compression" in options else {"stateStorage": {}}
    files = {"start.safetensors": base64.b64encode(START).decode()}
    namespace.federate("learners:Noisy", {"size": 500}, learner, files=files, **options)
    namespace.wait_for("Complete")
    namespace.kubectl("fedkeel", "fetch", "test", "--output", tmp_path / "pods")
    assert len(namespace.get("pvc")) == 4

    shutil.copy(ROOT / "tests/learners.py", tmp_path)
    (tmp_path / "start.safetensors").write_bytes(START)
    local = manifest(learner={"entrypoint": "learners:Noisy", "config": {"size": 500}}, **options)
    (tmp_path / "f.json").write_text(json.dumps(local))
    call(sys.executable, "-m", "fedkeel", "run", tmp_path / "f.json", "--output", tmp_path / "local")
    (model, sites), (local_model, local_sites) = results(tmp_path / "pods"), results(tmp_path / "local")
    assert_identical(model, local_model)
    assert sites == local_sites
    assert len(sites) == (7 if name == "codecs" else 3)


def tasks(namespace):
    """Unlike the message, these stay once the operator has found out why a site is absent."""
    sites = namespace.status().get("collaborators", {}).get("sites", ())
    return {site["name"]: site.get("task") for site in sites}


def test_a_deadline_added_in_mid_run_lets_it_finish_without_an_absent_site(namespace, tmp_path):
    sites = ["a", {"name": "b", "podTemplate": {"spec": {"nodeSelector": {"no-such": "node"}}}}]
    namespace.federate(sites=sites)
    wait_until(lambda: tasks(namespace) == {"a": None, "b": "evaluate"})
    namespace.federate(sites=sites, participation={"deadlineSeconds": 1})
    namespace.wait_for("Complete")
    fetched = namespace.kubectl("fedkeel", "fetch", "test", "--output", tmp_path)
    (degraded,) = [c for c in namespace.status()["conditions"] if c["type"] == "Degraded"]
    assert (degraded["status"], degraded["reason"]) == ("True", "RoundsMissed")
    for text in (degraded["message"], fetched.stderr):
        assert "b gave no update in 2 of 2 rounds" in text
        assert "the site was not connected" in text
    model, rounds = results(tmp_path)
    assert (model["steps"], [r["b"]["train"]["outcome"] for r in rounds[1:]]) == (2, ["late", "late"])


def test_state_with_no_storage_gets_a_warning_and_storage_can_be_added_in_mid_run(namespace, tmp_path):
    options = {"sites": "a", "config": {"holdAt": 2, "gate": "/tmp"}}
    namespace.federate("learners:Noisy", **options)
    wait_until(lambda: any("Add spec.learner.stateStorage" in text for _, text in namespace.events()))
    wait_until(lambda: namespace.status()["round"] == 1)
    namespace.federate("learners:Noisy", learner={"stateStorage": {}}, rounds=1, **options)
    namespace.wait_for("Complete")
    assert not namespace.status().get("warnings")
    assert len(namespace.get("pvc")) == 2
    namespace.kubectl("fedkeel", "fetch", "test", "--output", tmp_path)
    last = json.loads((tmp_path / "history.jsonl").read_text().splitlines()[-1])
    assert last["sites"]["a"]["evaluate"]["outcome"] == "ok"
    assert "it was given storage" in last["stateReset"]["a"]
    resized = json.dumps({"spec": {"learner": {"stateStorage": {"size": "2Gi"}}}})
    refusal = namespace.kubectl("patch", "federation/test", "--type=merge", "-p", resized, check=False)
    assert "cannot change during a run" in refusal.stderr
