"""Runs that report to a real MLflow server."""

import json
import shutil
import ssl
import time
import tracemalloc
import uuid
from base64 import b64encode
from datetime import UTC, datetime

import numpy as np
import pytest

from fedkeel.aggregator import tracker
from fedkeel.pki.authority import Authority
from fedkeel.storage.folder import Folder
from fedkeel.tracking.client import Client
from tests.builders import QUESTIONS, assert_identical, wait_until
from tests.tracking.server import Relay, running_mlflow

pytestmark = pytest.mark.slow(
    "runtime/fedkeel/tracking/*.py",
    "runtime/fedkeel/aggregator/**/*.py",
    "runtime/fedkeel/storage/*.py",
    "runtime/fedkeel/spec/tracking.py",
    "runtime/fedkeel/reports/figures.py",
    "tests/tracking/server.py",
)
ROUNDS = [(0, 2), (1, 1), (2, 0), (3, 1)]
"""The losses of three rounds of Counter with its peak at 2."""


@pytest.fixture(scope="module")
def mlflow(tmp_path_factory):
    with running_mlflow(tmp_path_factory.mktemp("mlflow")) as server:
        yield server


@pytest.fixture
def relay(mlflow):
    with Relay(mlflow.address) as relay:
        yield relay


@pytest.fixture
def experiment():
    return f'it\'s `é` & "100%" {uuid.uuid4().hex}'


@pytest.fixture
def tracking(relay, experiment, monkeypatch):
    monkeypatch.setattr(tracker, "_PAUSE_SECONDS", 0.02)
    return {"mlflow": {"uri": relay.uri, "experiment": experiment}}


@pytest.fixture
def counting(project, tracking):
    return project.write(config={"peak": 2}, rounds=3, tracking=tracking)


def test_a_killed_run_goes_on_as_the_same_mlflow_run(project, mlflow, experiment, tracking, tmp_path):
    secrets = {"spec": {"containers": [{"name": "collaborator", "env": [{"name": "K", "value": "sesame"}]}]}}
    config = {
        "peak": 2,
        "holdAt": 3,
        "data": ["postgres://me:sesame@db/heart?key=sesame"],
        "long": "x" * 7000,
    }
    project.write(config=config, learner={"podTemplate": secrets}, rounds=3, tracking=tracking)
    process = project.start("--workers=1")
    wait_until(lambda: [run for run in mlflow.runs(experiment) if run.data.tags.get("fedkeel.round") == "1"])
    assert mlflow.runs(experiment)[0].info.status == "RUNNING"
    project.kill_all()
    process.communicate()
    project.let_go()

    assert "MLflow" not in project.run(0, "--workers=1")
    (run,) = mlflow.runs(experiment)
    assert (run.info.run_name, run.info.status) == ("test/out", "FINISHED")
    assert mlflow.series(run, "evaluate/loss") == ROUNDS
    assert mlflow.series(run, "sites/b/train/round") == [(1, 1), (2, 2), (3, 3)]
    assert mlflow.series(run, "round/bytesUp") == [(n["round"], n["bytesUp"]) for n in project.history()]
    assert run.data.tags["fedkeel.best.round"] == "2"
    assert run.data.params["aggregation.method"] == "WeightedMean"
    assert run.data.params["collaborators.a.tasks"] == '["Train", "Evaluate"]'
    assert run.data.params["learner.config.data"] == '["postgres://db/heart"]'
    assert "sesame" not in json.dumps(run.to_dictionary())
    names = ("best.safetensors", "last.safetensors", "history.jsonl")
    assert mlflow.files(run, tmp_path / "files") == {n: (project.output / n).read_bytes() for n in names}


def test_tracking_can_come_and_go_and_changes_nothing_that_is_stored(
    new_project, mlflow, relay, experiment, tracking, tmp_path
):
    plain = new_project().write("learners:Noisy", rounds=4)
    plain.play()
    tracked = new_project()
    tracked.write("learners:Noisy", rounds=1).play()
    tracked.write("learners:Noisy", rounds=1, tracking=tracking).play()
    tracked.write("learners:Noisy", rounds=3).play()
    tracked.write("learners:Noisy", rounds=4, tracking=tracking).play()

    assert_identical(tracked.model(), plain.model())
    assert (tracked.output / "run-spec.json").read_text() == (plain.output / "run-spec.json").read_text()
    (run,) = mlflow.runs(experiment)
    assert mlflow.series(run, "evaluate/loss") == [
        (n["round"], n["evaluate"]["loss"]) for n in plain.history()
    ]
    assert (run.data.params["rounds"], run.data.tags["fedkeel.changed.rounds"]) == ("1", "4")
    files = mlflow.files(run, tmp_path / "files")
    assert files["last.safetensors"] == (tracked.output / "last.safetensors").read_bytes()

    relay.paths.clear()
    tracked.play()
    assert [path for path in relay.paths if "artifacts" in path or "log-batch" in path] == []
    tracked.write("learners:Noisy", rounds=4, seed=1, tracking=tracking).play("Failed")
    assert mlflow.runs(experiment)[0].info.status == "FINISHED"


def test_a_new_store_and_a_copied_one_are_new_runs(counting, mlflow, experiment):
    counting.play()
    shutil.move(counting.output, counting.folder / "copy")
    counting.play()
    counting.output = counting.folder / "copy"
    counting.play()
    runs = mlflow.runs(experiment)
    assert sorted(run.info.run_name for run in runs) == ["test/copy", "test/out", "test/out"]
    assert [mlflow.series(run, "evaluate/loss") for run in runs] == [ROUNDS] * 3


def test_lost_answers_make_no_second_run_and_no_second_value(counting, mlflow, relay, experiment):
    relay.after = lambda request: request.path.endswith("runs/create") and 502
    # Each attempt finds what the one before has made.
    assert "MLflow" not in counting.play()

    (run,) = mlflow.runs(experiment)
    mlflow.client.delete_tag(run.info.run_id, "fedkeel.round")
    assert "MLflow" not in counting.play()
    (run,) = mlflow.runs(experiment)
    assert run.data.tags["fedkeel.round"] == "3"
    assert mlflow.series(run, "evaluate/loss") == ROUNDS


async def test_a_server_that_comes_back_gets_what_it_missed(stage, mlflow, relay, experiment, tracking):
    relay.before = lambda request: 503
    model = {"w": np.zeros(1, np.float32)}
    entries = [{"name": name, "tasks": ["Train"]} for name in "abc"]
    await stage.start(model, sites=entries, rounds=9, tracking=tracking)
    sites = [stage.a, stage.site("b"), stage.site("c")]
    # With those of the sites, a round has more metrics than one request takes.
    odd = ["a@1", "a#1", "a_1", "../up", "a//b", "end/", "ünï 1"]
    metrics = dict.fromkeys([*odd, *(f"m{number}" for number in range(249))], 0.0)
    for round in (1, 2, 3, 4):
        for site in sites:
            await site.train(round, model, **metrics | {"m0": float(round)})
    status = await stage.status_when(lambda status: status.round == 4 and status.warnings)
    assert status.warnings == [
        f"MLflow at {relay.uri} fails with HTTP 503; see its log. "
        "The run goes on, and MLflow gets what it missed later"
    ]

    relay.before = lambda request: None
    await stage.status_when(lambda status: not status.warnings)
    (run,) = mlflow.runs(experiment)
    assert mlflow.series(run, "train/m0") == [(1, 1), (2, 2), (3, 3)]
    assert len([key for key in run.data.metrics if "train/" in key]) == 4 * 256


def test_a_hanging_server_delays_only_the_ending_and_the_same_command_catches_up(
    counting, mlflow, relay, experiment, monkeypatch
):
    relay.before = relay.hang
    with monkeypatch.context() as patch:
        patch.setattr(tracker, "PATIENCE_SECONDS", 0.3)
        assert "does not have the whole run: it is slow to answer. To send the rest" in counting.play()
    assert len(counting.history()) == 4

    relay.before = lambda request: None
    assert "MLflow" not in counting.play()
    (run,) = mlflow.runs(experiment)
    assert run.info.status == "FINISHED"
    assert mlflow.series(run, "evaluate/loss") == ROUNDS


def test_the_ending_waits_for_a_backlog_while_the_server_answers(
    counting, mlflow, relay, experiment, monkeypatch, tmp_path
):
    # The dozen calls of one update together take longer than the patience, and none does alone.
    relay.before = lambda request: time.sleep(0.3)
    monkeypatch.setattr(tracker, "PATIENCE_SECONDS", 3)
    assert "MLflow" not in counting.play()
    (run,) = mlflow.runs(experiment)
    assert "history.jsonl" in mlflow.files(run, tmp_path / "files")


def test_a_failed_run_is_failed_and_keeps_its_rounds(project, mlflow, experiment, tracking, tmp_path):
    config = {"sitsOut": {"a": [2]}}
    project.write("learners:Contracting", config, {"maxAttempts": 1}, sites="a", tracking=tracking)
    project.run(1)
    (run,) = mlflow.runs(experiment)
    assert run.info.status == "FAILED"
    assert "sitting this round out" in run.data.tags["fedkeel.message"]
    assert mlflow.series(run, "evaluate/loss") == [(0, 1)]
    assert "best.safetensors" in mlflow.files(run, tmp_path / "files")


TABLE = {"entrypoint": "fedkeel.learning.table:build", "config": {"file": "t.csv", "testFile": "t.csv"}}
WORKFLOWS = {
    "Custom": (QUESTIONS, "answer/count", ["result.json", "result.safetensors"]),
    "Evaluate": ({"workflow": {"type": "Evaluate"}, "rounds": None}, "evaluate/loss", []),
    "Statistics": (
        {"workflow": {"type": "Statistics"}, "rounds": None, **TABLE},
        "round/bytesUp",
        ["statistics.json"],
    ),
    "BoostedTrees": (
        {"workflow": {"type": "BoostedTrees", "trees": {"target": "ill"}}, **TABLE},
        "train/loss",
        ["best.xgboost.json", "last.xgboost.json"],
    ),
}


@pytest.mark.parametrize("workflow", WORKFLOWS)
def test_every_workflow_sends_its_files(project, mlflow, experiment, tracking, tmp_path, workflow):
    options, metric, names = WORKFLOWS[workflow]
    (project.folder / "t.csv").write_text("x,ill\n" + "".join(f"{n},{n // 50}\n" for n in range(100)))
    assert "MLflow" not in project.write(**options, tracking=tracking).play()
    (run,) = mlflow.runs(experiment)
    assert run.info.status == "FINISHED"
    assert metric in run.data.metrics
    expected = {name: (project.output / name).read_bytes() for name in (*names, "history.jsonl")}
    assert mlflow.files(run, tmp_path / "files") == expected


def test_a_large_file_is_never_held_whole(mlflow, tmp_path):
    run = mlflow.client.create_run("0")
    content = np.random.default_rng(0).bytes(32 * 2**20)
    (tmp_path / "model").write_bytes(content)
    tracemalloc.start()
    try:
        Client(mlflow.uri).upload(run.info.artifact_uri, "model", *Folder(tmp_path).stream("model"))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 8 * 2**20
    assert mlflow.files(run, tmp_path / "files") == {"model": content}


def test_each_refusal_names_its_fix(counting, mlflow, relay, experiment, tmp_path):
    relay.before = lambda request: request.headers.replace_header("Host", "mlflow:5000")
    assert "add that to the server's --allowed-hosts" in counting.play()
    relay.before = lambda request: 302
    assert "does not answer as MLflow does (HTTP 302)" in counting.play()
    relay.before = lambda request: None

    experiment_id = mlflow.client.create_experiment(experiment, artifact_location=str(tmp_path / "direct"))
    mlflow.client.delete_experiment(experiment_id)
    assert "among its deleted ones; restore it" in counting.play()
    mlflow.client.restore_experiment(experiment_id)
    assert "takes no result files" in counting.play()
    (run,) = mlflow.runs(experiment)
    assert run.info.status == "FINISHED"
    assert mlflow.series(run, "evaluate/loss") == ROUNDS


def test_credentials_and_the_ca_come_from_the_environment(
    project, mlflow, tracking, experiment, tmp_path, monkeypatch, caplog
):
    caplog.set_level("INFO")
    now = datetime.now(UTC)
    Authority.create(now).issue_server(["127.0.0.1"], now).write(tmp_path / "keys")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(tmp_path / "keys/tls.crt", tmp_path / "keys/tls.key")
    accepted = ["Bearer sesame"]
    with Relay(mlflow.address, tls) as relay:
        relay.before = lambda request: request.headers["Authorization"] not in accepted and 401
        project.write(tracking={"mlflow": tracking["mlflow"] | {"uri": relay.uri}})
        assert "name that file in MLFLOW_TRACKING_SERVER_CERT_PATH" in project.play()
        monkeypatch.setenv("MLFLOW_TRACKING_SERVER_CERT_PATH", str(tmp_path / "keys/ca.crt"))
        assert "refuses access (HTTP 401)" in project.play()
        monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "sesame\nsesame")
        assert "has a character that no token has" in project.play()
        monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "sesame\n")
        assert "MLflow" not in project.play()
        monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "me")
        monkeypatch.setenv("MLFLOW_TRACKING_PASSWORD", "sésame")
        accepted[0] = f"Basic {b64encode('me:sésame'.encode()).decode()}"
        assert "MLflow" not in project.play()
    assert "sesame" not in caplog.text
    assert [run.info.status for run in mlflow.runs(experiment)] == ["FINISHED"]
