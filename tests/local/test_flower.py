import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.builders import ROOT, wait_until
from tests.faults.rig import free_port


@pytest.fixture(autouse=True)
def clients(project, monkeypatch):
    monkeypatch.setenv("FLWR_TELEMETRY_ENABLED", "0")
    monkeypatch.setenv("FLWR_HOME", str(project.folder / "flower"))
    shutil.copy(ROOT / "tests/flower_clients.py", project.folder)


def run_flower(folder):
    address = "127.0.0.1", free_port()

    def is_listening():
        with socket.socket() as probe:
            return probe.connect_ex(address) == 0

    with ExitStack() as stack:

        def start(*arguments):
            command = [sys.executable, "flower_clients.py", f"127.0.0.1:{address[1]}", *arguments]
            environment = os.environ | {"no_grpc_proxy": "127.0.0.1"}
            process = stack.enter_context(subprocess.Popen(command, cwd=folder, env=environment))
            stack.callback(process.kill)
            return process

        server = start()
        wait_until(is_listening)
        for partition in "012":
            start(partition)
        assert server.wait() == 0
    return np.load(folder / "flower.npy"), np.load(folder / "losses.npy")


def test_unchanged_clients_end_in_the_model_of_flowers_own_fedavg(project):
    project.write("flower_clients:client_fn", sites=[{"name": "s", "replicas": 3}], rounds=4).run(
        0, "--workers=1"
    )
    model, losses = run_flower(project.folder)
    ours = project.model()
    np.testing.assert_allclose(np.hstack([ours[name] for name in sorted(ours)]), model, rtol=1e-5)
    np.testing.assert_allclose(
        [line["evaluate"]["loss"] for line in project.history()[1:]], losses, rtol=1e-4
    )
    assert list(project.history()[1]["train"]) == ["bias"]


def test_a_client_class_takes_its_arguments_from_the_config(project):
    project.write("flower_clients:Regression", {"partition": 2, "other": 1}, sites="a", rounds=1).play()
    assert project.history()[1]["sites"]["a"]["train"]["weight"] == 50


def test_a_contexts_state_outlives_the_learner(project):
    for rounds in (1, 3):
        project.write("flower_clients:counting_client_fn", {"step": 2}, sites="a", rounds=rounds).play()
    assert [line["train"]["fits"] for line in project.history()[1:]] == [2, 4, 6]
    assert project.history()[1]["sites"]["a"]["evaluate"]["outcome"] == "unsupported"


def test_a_client_fn_gives_the_same_run_inside_its_app(project):
    runs = []
    for entrypoint in ("flower_clients:client_fn", "flower_clients:app"):
        project.write(entrypoint, sites=[{"name": "s", "replicas": 2}]).play()
        model = {name: tensor.tolist() for name, tensor in project.model().items()}
        runs.append((model, [(line.get("train"), line["evaluate"]) for line in project.history()]))
        shutil.rmtree(project.output)
    assert runs[0] == runs[1]


def test_an_older_client_fn_gets_its_index_as_text(project):
    project.write("flower_clients:numbered_client_fn", sites="a", rounds=1).play()
    assert project.history()[1]["sites"]["a"]["train"]["weight"] == 35


def test_a_torch_client_with_no_get_parameters_starts_from_its_module(project):
    project.write("flower_clients:quickstart_client_fn", sites="a").play()
    assert (len(project.model()), project.model()["00006"]) == (7, 2)


def test_a_file_whose_names_give_no_order_is_refused(project):
    save_file({"weight": np.zeros(1), "bias": np.ones(1)}, project.folder / "start")
    output = project.write("flower_clients:FitOnly", sites="a", initialModel={"url": "start"}).play("Failed")
    assert "takes arrays by position" in output


def test_a_learner_that_only_imports_an_older_flower_is_left_alone(project):
    (project.folder / "mine.py").write_text(
        "import sys, flwr, learners\n"
        "sys.modules['flwr.proto.recorddict_pb2'] = None\n"
        "import flwr.client; del flwr.client.__getattr__\n"
        "def build(context): return learners.Counter(context)\n"
    )
    project.write("mine:build", sites="a").run()
    assert project.model()["steps"] == 2


def test_state_that_evaluate_keeps_is_not_dropped_in_silence(project):
    (project.folder / "mine.py").write_text(
        "from flower_clients import *\n"
        "def client_fn(context: Context):\n"
        "    class Keeping(Regression):\n"
        "        def evaluate(self, parameters, config):\n"
        "            context.state['seen'] = ConfigRecord({'round': config['server_round']})\n"
        "            return super().evaluate(parameters, config)\n"
        "    return Keeping()\n"
    )
    assert project.write("mine:client_fn", sites="a").run().count("context.state is dropped") == 1
