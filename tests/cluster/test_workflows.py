import base64
import json
import shutil
import sys

import numpy as np
from safetensors.numpy import save

from tests.builders import QUESTIONS, ROOT, manifest, wait_until
from tests.cluster.kube import AGGREGATOR, SITES, call, code, in_pods


def test_a_custom_workflow_outlasts_its_aggregator_and_a_new_run_evaluates_a_model(namespace, tmp_path):
    namespace.apply(
        code(
            {
                "start.safetensors": base64.b64encode(
                    save({"w": np.float32([5, 0, 0]), "steps": np.array(0)})
                ).decode()
            }
        )
    )
    workflow = {"workflow": QUESTIONS["workflow"], "rounds": None}
    namespace.apply(in_pods("learners:Answering", {"holdAt": 2, "gate": "/tmp"}, **workflow))
    namespace.wait_for_round(1)
    shown = namespace.kubectl("fedkeel", "status", "test").stdout
    assert "round 1" in shown
    assert "count 1" in shown
    namespace.kubectl("delete", "pods", AGGREGATOR)
    for pod in namespace.get("pods", SITES):
        call("kubectl", "exec", "-n", namespace.name, pod["metadata"]["name"], "--", "touch", "/tmp/go")
    pods, local = tmp_path / "pods", tmp_path / "local"
    shown = namespace.kubectl("fedkeel", "fetch", "test", "--wait", "--output", pods).stdout
    assert shown.split() == [
        str(pods / name) for name in ("result.json", "result.safetensors", "history.jsonl")
    ]
    shutil.copy(ROOT / "tests/learners.py", tmp_path)
    (tmp_path / "f.json").write_text(json.dumps(manifest(**QUESTIONS)))
    call(sys.executable, "-m", "fedkeel", "run", tmp_path / "f.json", "--output", local, "--workers=1")
    for name in ("result.json", "result.safetensors"):
        assert (pods / name).read_bytes() == (local / name).read_bytes()

    evaluation = {
        "workflow": {"type": "Evaluate"},
        "rounds": None,
        "initialModel": {"url": "start.safetensors"},
    }
    namespace.apply(in_pods(config={"peak": 2}, runId="scores", **evaluation))
    wait_until(lambda: namespace.status().get("runId") == "scores")
    done = namespace.kubectl("fedkeel", "fetch", "test", "--wait", "--output", pods)
    assert "result.json is not of this run" in done.stderr
    (line,) = map(json.loads, (pods / "history.jsonl").read_text().splitlines())
    assert line["evaluate"] == {"loss": 3}
    assert namespace.status()["metrics"]["evaluate"] == {"loss": 3}
    assert ("Succeeded", "Scored the model at 2 of 2 sites") in namespace.events()
