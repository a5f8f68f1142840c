import json
import shutil
import sys

from safetensors.numpy import load_file

from tests.builders import ROOT, assert_identical, manifest, wait_until
from tests.cluster.kube import SITES, call


def test_a_deleted_pods_replacement_goes_on_from_the_next_batch(namespace, tmp_path):
    """crossSite also brings the claim that keeps the checkpoint."""
    options = {"sites": "a", "rounds": 3, "evaluation": {"crossSite": True}}
    learner = {"entrypoint": "torch_learners:Small", "optimizerState": "ContinueLocal"}
    shutil.copy(ROOT / "tests/torch_learners.py", tmp_path)
    namespace.kubectl("create", "configmap", "code", f"--from-file={tmp_path / 'torch_learners.py'}")
    in_pods = {"code": {"configMap": "code"}, "config": {"holdAt": 2, "gate": "/tmp"}}
    namespace.apply(manifest(learner=learner | in_pods, **options))
    namespace.wait_for_round(1)
    wait_until(lambda: "holding" in namespace.kubectl("logs", SITES, check=False).stdout)
    (pod,) = namespace.get("pods", SITES)
    words = ("-n", namespace.name, pod["metadata"]["name"], "--", "sh", "-c", "cat /proc/[0-9]*/environ")
    environment = call("kubectl", "exec", *words, check=False).stdout
    assert "OMP_WAIT_POLICY=PASSIVE" in environment
    assert "LD_LIBRARY_PATH=/usr/local/nvidia/lib64" in environment
    namespace.kubectl("delete", "pods", SITES)
    namespace.wait_for("Complete")
    assert "Resuming round 2 at epoch 1, batch 1" in namespace.kubectl("logs", SITES, "--tail=-1").stdout
    assert "module is on the device cpu" in namespace.kubectl("logs", SITES, "--tail=-1").stdout
    (site,) = namespace.status()["collaborators"]["sites"]
    assert (site["lastOutcome"], site["device"]) == ("ok", "cpu")

    pods, local = tmp_path / "pods", tmp_path / "local"
    namespace.kubectl("fedkeel", "fetch", "test", "--output", pods)
    lines = [json.loads(line) for line in (pods / "history.jsonl").read_text().splitlines()]
    assert [line["train"]["ran"] for line in lines[1:]] == [8, 3, 8]
    (tmp_path / "f.json").write_text(json.dumps(manifest(learner=learner, **options)))
    call(sys.executable, "-m", "fedkeel", "run", tmp_path / "f.json", "--output", local)
    assert_identical(load_file(pods / "last.safetensors"), load_file(local / "last.safetensors"))
    assert (pods / "cross-site.json").read_text() == (local / "cross-site.json").read_text()
