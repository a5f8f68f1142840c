"""One run, trained in three parts by two Federations, gives the model that a local run gives."""

import base64

import numpy as np
from safetensors.numpy import save

from tests.builders import assert_identical, wait_until
from tests.cluster.kube import TIMEOUT
from tests.local.conftest import Project

START = save({"w": np.linspace(-1, 1, 500, dtype=np.float32), "steps": np.array(10)})
LONGEST = "0.a-long-name-with-dots-".ljust(63, "x")
OPTIONS = {
    "entrypoint": "learners:Noisy",
    "config": {"size": 500},
    "sites": [{"name": "s" * 58, "replicas": 2}],
    "initialModel": {"url": "start.safetensors"},
    # Error feedback brings the sites' claims by itself.
    "compression": {"upload": {"codec": "SKC"}, "download": {"codec": "EDEN", "bits": 2}},
    "aggregation": {"method": "Custom", "entrypoint": "learners:add_history"},
    "participation": {"sampleFraction": 0.5},
    "evaluation": {"everyRounds": 2, "locallyTuned": True},
}
DELETE = {"$patch": "delete"}
OWN_TEMPLATE = {
    "spec": {
        "containers": [{"name": "aggregator", "resources": {"limits": {"memory": "1Gi"}}}],
        "securityContext": {"runAsUser": DELETE, "runAsGroup": DELETE},
    }
}


def test_a_run_is_continued_by_more_rounds_and_by_another_federation_and_outlives_both(namespace, tmp_path):
    def federate(name, rounds, **more):
        files = {"start.safetensors": base64.b64encode(START).decode()}
        namespace.federate(name=name, rounds=rounds, files=files, **OPTIONS, **more)

    federate(LONGEST, 2, aggregator={"image": "INVALID"})
    wait_until(lambda: "INVALID" in namespace.degradation(LONGEST))
    assert "INVALID" in namespace.kubectl("fedkeel", "fetch", LONGEST, "-o", tmp_path, check=False).stderr
    federate(LONGEST, 2)
    namespace.wait_for("Complete", LONGEST)
    federate(LONGEST, 4)
    assert len(namespace.fetch(tmp_path / "part", LONGEST, "--wait")[1]) == 5

    storage = {"existingClaim": namespace.status(LONGEST)["storage"]["claimName"]}
    namespace.kubectl("delete", "federation", LONGEST, "--cascade=foreground", TIMEOUT)
    federate("next", 6, storage=storage, aggregator={"podTemplate": OWN_TEMPLATE})
    namespace.wait_for("Complete", "next")
    assert (
        "runAsUser"
        not in namespace.get("job", "next-aggregator")["spec"]["template"]["spec"]["securityContext"]
    )
    namespace.kubectl("delete", "federation/next", "--cascade=foreground", TIMEOUT)
    wait_until(lambda: not namespace.get("jobs,pods,services,secrets,networkpolicies"))
    assert len(namespace.get("pvc")) == 3

    namespace.kubectl("create", "quota", "limits", "--hard=limits.memory=10Gi")
    wait_until(lambda: namespace.get("quota", "limits")["status"].get("used"))
    model, history = namespace.fetch(tmp_path / "pods", "next")
    local = Project(tmp_path / "local").write(rounds=6, **OPTIONS)
    (local.folder / "start.safetensors").write_bytes(START)
    local.play()
    assert_identical(model, local.model())
    assert [line["sites"] for line in history] == [line["sites"] for line in local.history()]
