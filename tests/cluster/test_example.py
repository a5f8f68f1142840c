import json
import shutil
import sys

import pytest
from safetensors.numpy import load_file

from fedkeel.spec.loader import load_federation
from tests.builders import ROOT, assert_identical
from tests.cluster.demo import run_example
from tests.cluster.kube import Namespace, call
from tests.manual.pages import run, script


@pytest.fixture
def local_digits(tmp_path_factory):
    """The output folder of the example's local run. One worker loads torch only once."""
    output = tmp_path_factory.mktemp("digits")
    call(
        sys.executable,
        "-m",
        "fedkeel",
        "run",
        "examples/digits/federation.yaml",
        "--output",
        output,
        "--workers=1",
    )
    return output


@pytest.mark.timeout(600)
def test_the_example_trains_is_scraped_ends_and_equals_the_local_run(
    system, namespace, local_digits, tmp_path
):
    """It is done with the editor role alone."""
    kubeconfig = namespace.editors_kubeconfig(tmp_path)
    rounds = load_federation(ROOT / "examples/digits/federation.yaml").spec.rounds
    outcome = run_example(Namespace(namespace.name, kubeconfig), tmp_path)

    for name in ("last.safetensors", "best.safetensors"):
        assert_identical(load_file(tmp_path / name), load_file(local_digits / name))
    accuracy = [
        json.loads(line)["evaluate"]["accuracy"]
        for line in (tmp_path / "history.jsonl").read_text().splitlines()
    ]
    assert len(accuracy) == rounds + 1
    assert accuracy[-1] >= 0.95

    # Prometheus may see only the end of this short run. test_study.py scrapes one that is under way.
    # A model is scored during the next round, and the last one by the closing evaluation.
    assert set(outcome.scraped) <= {(r + 1, value) for r, value in enumerate(accuracy)} | {
        (rounds, accuracy[-1])
    }
    assert outcome.scraped[-1] == (rounds, accuracy[-1])

    row = dict(zip(*(line.split() for line in outcome.table.splitlines()), strict=True))
    assert [row[name] for name in ("PHASE", "ROUND", "METRIC")] == ["Succeeded", str(rounds), "accuracy"]
    assert row["BEST"] == f"{max(accuracy):.4g}"
    assert {"Created", "Succeeded"} <= {reason for reason, _ in namespace.events()}
    assert [pod["status"]["phase"] for pod in outcome.pods] == ["Succeeded"] * 5
    assert len(namespace.get("pods")) == 5
    created = namespace.get("federation", "digits")["metadata"]["creationTimestamp"]
    log = system.kubectl("logs", "deployment/fedkeel-test-operator", f"--since-time={created}").stdout
    ours = [line for line in log.splitlines() if namespace.name in line or "fedkeel-test-" not in line]
    assert not [line for line in ours if " ERROR " in line or " WARNING " in line]

    shutil.copytree(ROOT / "examples/digits", tmp_path / "examples/digits")
    commands = "\n".join(
        script(page, on_cluster=True) for page in ("README.md", "docs/kubernetes.md", "docs/operations.md")
    )
    assert "round 20 of 20" in run(commands, tmp_path, KUBECONFIG=kubeconfig)
