"""A Federation that lives in a chart. Its first run fails, and a new runId starts the second."""

import json

import pytest

from tests.builders import wait_until
from tests.cluster.kube import HELD, SITES, TIMEOUT, call, code, in_pods

RAISING = "from learners import Faulty as build"


@pytest.mark.timeout(600)
def test_a_failed_run_is_followed_by_another_and_both_are_kept(namespace, tmp_path):
    (tmp_path / "chart/templates").mkdir(parents=True)
    (tmp_path / "chart/Chart.yaml").write_text("{apiVersion: v2, name: study, version: 1.0.0}")

    def release(federation, *flags):
        (tmp_path / "chart/templates/federation.yaml").write_text(json.dumps(federation))
        call("helm", "upgrade", "--install", "study", tmp_path / "chart", "-n", namespace.name, *flags)

    namespace.apply(code())
    release(in_pods("mine:build", {"fault": "raise"}, sites="a", runId="first"))
    fail_for_lack_of_code(namespace, tmp_path)
    namespace.patch("configmap/code", {"data": {"mine.py": RAISING}})
    namespace.kubectl("fedkeel", "resume", "test")
    fail_in_training(namespace, tmp_path)

    second = {"entrypoint": "learners:Noisy", "config": HELD, "sites": "a", "runId": "second"}
    release(in_pods(**second), "--wait=watcher", TIMEOUT)
    assert (namespace.status()["runId"], namespace.status()["phase"]) == ("second", "Running")
    wait_until(lambda: any("Add spec.learner.stateStorage" in text for _, text in namespace.events()))
    namespace.wait_for_round(1)
    mended = in_pods(**second, learner={"stateStorage": {}}, rounds=1)
    release(mended, "--wait=watcher", TIMEOUT)
    model, history = namespace.fetch(tmp_path / "second", "test", "--wait")
    assert model["steps"] == 1
    assert history[-1]["sites"]["a"]["evaluate"]["outcome"] == "ok"
    assert "it was given storage" in history[-1]["stateReset"]["a"]
    assert not namespace.status().get("warnings")
    mended["spec"]["ttlSecondsAfterFinished"] = 0
    release(mended, "--wait=watcher", TIMEOUT)
    wait_until(lambda: not namespace.get("jobs,pods,services"))

    rows = [line.split() for line in namespace.kubectl("fedkeel", "runs", "test").stdout.splitlines()[1:]]
    assert [(row[1], row[3]) for row in rows] == [("first", "Failed"), ("second", "Succeeded")]
    editor = f"--kubeconfig={namespace.editors_kubeconfig(tmp_path)}"
    assert namespace.fetch(tmp_path / "first", "test", "--run=first", editor)[0]["steps"] == 0
    assert "KeyError" in (tmp_path / "first/run-failure.txt").read_text()
    namespace.kubectl("fedkeel", "delete-run", "test", "first", "--yes", editor)
    wait_until(lambda: rows[0][0] not in namespace.kubectl("get", "pvc").stdout)
    assert len(namespace.get("pvc")) == 2


def fail_for_lack_of_code(namespace, folder):
    namespace.wait_for("Failed")
    assert "there is no module 'mine'" in namespace.status()["message"]
    refusal = namespace.kubectl("fedkeel", "fetch", "test", "--output", folder, check=False)
    assert refusal.returncode == 1
    assert "no model has been committed yet" in refusal.stderr


def fail_in_training(namespace, folder):
    (folder / "store").mkdir()
    done = namespace.kubectl("fedkeel", "fetch", "test", "--wait", "--output", folder, check=False)
    assert done.returncode == 1
    assert "holds a local run" in done.stderr
    assert f"Failed: {(folder / 'run-failure.txt').read_text()}" in done.stderr
    assert "a failed 3 attempts: KeyError: 'no column" in namespace.status()["message"]
    assert len(namespace.ended_pods()) == 2
    assert "Failed" in dict(namespace.events())
    assert 'learners.py", line' in namespace.kubectl("logs", SITES, "--tail=-1").stdout
