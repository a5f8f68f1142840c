"""A ClientApp gives the same results in a run as under Flower's own FedAvg."""

import shutil
from copy import deepcopy

import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, ConfigRecord, Context, RecordDict
from flwr.serverapp.strategy import FedAvg
from flwr.supercore.task_identity import TaskIdentity

from fedkeel.storage.tensor_files import write_tensors
from tests import flower_apps
from tests.builders import ROOT

RUN_CONFIG = {"local-epochs": 2, "optimizer.momentum": 0.5}
TRAIN_CONFIG = {"lr": 0.3}
EVALUATE_CONFIG = {"power": 2}
CONFIG = RUN_CONFIG | {"flower": {"trainConfig": TRAIN_CONFIG, "evaluateConfig": EVALUATE_CONFIG}}
SITES = [{"name": "s", "replicas": 3}]


class DirectGrid:
    """Hands each message of a Flower strategy to the app, in this process."""

    def __init__(self, app, count):
        self._app = app
        self._contexts = {
            10 + i: Context(1, 10 + i, {"partition-id": i, "num-partitions": count}, RecordDict(), RUN_CONFIG)
            for i in range(count)
        }

    def get_node_ids(self):
        return list(self._contexts)

    def send_and_receive(self, messages, timeout):
        return [self._app(deepcopy(sent), self._contexts[sent.metadata.dst_node_id]) for sent in messages]


@pytest.fixture
def under_flower(monkeypatch):
    for name in ("_run_id", "_node_id", "_task_id"):
        monkeypatch.setattr(TaskIdentity, name, 1)
    return FedAvg().start(
        DirectGrid(flower_apps.app, 3),
        ArrayRecord({name: Array(tensor) for name, tensor in flower_apps.first_model().items()}),
        num_rounds=4,
        train_config=ConfigRecord(TRAIN_CONFIG),
        evaluate_config=ConfigRecord(EVALUATE_CONFIG),
    )


@pytest.fixture(autouse=True)
def app_files(project, monkeypatch):
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")
    monkeypatch.setenv("FLWR_DISABLE_UPDATE_CHECK", "1")
    shutil.copy(ROOT / "tests/flower_apps.py", project.folder)
    write_tensors(project.folder / "first", flower_apps.first_model(), ("round", "0"))


def write(project, model="first", **options):
    return project.write("flower_apps:app", CONFIG, sites=SITES, initialModel={"url": model}, **options)


def test_an_app_ends_in_the_model_and_metrics_of_flowers_own_fedavg(project, under_flower):
    # The second half of the run has new learners, so the momentum in context.state comes from the disk.
    write(project, rounds=2).play()
    write(project, rounds=4).run(0, "--workers=1")

    assert project.model().keys() == under_flower.arrays.keys()
    for name, tensor in project.model().items():
        np.testing.assert_allclose(tensor, under_flower.arrays[name].numpy(), rtol=0, atol=1e-5)
    for round in range(1, 5):
        line = project.history()[round]
        theirs = under_flower.train_metrics_clientapp[round]
        first, second = theirs["losses"]
        assert line["train"] == pytest.approx({"losses.0": first, "losses.1": second, "stamp": round}, 1e-5)
        assert line["evaluate"] == pytest.approx(dict(under_flower.evaluate_metrics_clientapp[round]), 1e-5)


def test_a_runs_result_starts_another_with_its_tensors_in_order(project):
    write(project, rounds=1).play()
    score = project.history()[1]["evaluate"]["loss"]
    shutil.copy(project.output / "last.safetensors", project.folder / "trained")
    shutil.rmtree(project.output)
    write(project, "trained", workflow={"type": "Evaluate"}, rounds=None).play()
    assert project.history()[0]["evaluate"]["loss"] == score


def test_an_app_that_cannot_score_model_0_trains_on_as_in_flower(project):
    path = project.folder / "flower_apps.py"
    path.write_text(
        path.read_text().replace('= message.content["config"]["s', '= 1 / message.content["config"]["s')
    )
    assert write(project, rounds=1).run(0, "--workers=1").count("ZeroDivisionError") == 1
    assert project.history()[0]["evaluate"] == {}
    assert project.history()[1]["evaluate"]["stamp"] == 1

    shutil.rmtree(project.output)
    output = write(project, workflow={"type": "Evaluate"}, rounds=None).play("Failed")
    assert "No site scored the model: evaluate failed with ZeroDivisionError" in output


def test_without_a_first_model_the_error_says_what_writes_one(project):
    output = project.write("flower_apps:app", CONFIG, sites="a").play("Failed")
    assert "fedkeel init DIR --from-flower APP" in output


def test_local_tensors_are_refused_with_what_replaces_them(project):
    assert "keep such tensors in context.state" in write(project, learner={"localTensors": ["offset"]}).play(
        "Failed"
    )
