"""A run on the cluster reports to an MLflow server, which the test starts where pods can reach it."""

import pytest

from tests.builders import wait_until
from tests.cluster.kube import AGGREGATOR
from tests.cluster.nodes import address_of_this_machine
from tests.tracking.server import running_mlflow


@pytest.mark.slow(
    "runtime/fedkeel/tracking/*.py",
    "runtime/fedkeel/aggregator/tracker.py",
    "operator/fedkeel_operator/manifests/network.py",
    "tests/tracking/server.py",
)
def test_a_run_that_loses_its_aggregator_is_one_mlflow_run(namespace, tmp_path):
    with running_mlflow(tmp_path, address_of_this_machine()) as mlflow:
        config = {"peak": 2, "holdAt": 3, "gate": "/tmp"}
        tracking = {"mlflow": {"uri": mlflow.uri, "experiment": "heart"}}
        namespace.federate(config=config, sites="a", rounds=3, runId="first", tracking=tracking)
        namespace.wait_for_round(2)
        wait_until(lambda: [run for run in mlflow.runs("heart") if "evaluate/loss" in run.data.metrics])
        namespace.kubectl("delete", "pods", AGGREGATOR)
        namespace.let_go()
        namespace.wait_for("Complete")

        assert not namespace.status().get("warnings")
        (run,) = mlflow.runs("heart")
        assert (run.info.run_name, run.info.status) == ("test/first", "FINISHED")
        assert mlflow.series(run, "evaluate/loss") == [(0, 2), (1, 1), (2, 0), (3, 1)]
        namespace.fetch(tmp_path / "fetched")
        best = (tmp_path / "fetched/best.safetensors").read_bytes()
        assert mlflow.files(run, tmp_path / "downloaded")["best.safetensors"] == best
