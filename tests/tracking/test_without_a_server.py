"""What tracking does where no MLflow server is needed to see it."""

import socket
from pathlib import Path

import pytest

from fedkeel.spec.loader import ManifestError, parse_federation
from fedkeel.spec.overrides import Override, folder_name
from fedkeel.spec.site_settings import SiteSettings
from fedkeel.status.history import HistoryLine, SiteResult
from fedkeel.storage.history import DatedLine
from fedkeel.tracking.client import Client, Trouble
from fedkeel.tracking.entries import MAX_SITES, metrics_of, parameters_of, run_name
from tests.builders import federation, manifest

TRACKING = {"mlflow": {"uri": "http://127.0.0.1:9"}}


@pytest.fixture
def absent():
    """The address of a port that is ours, and on which nothing listens."""
    with socket.socket() as taken:
        taken.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{taken.getsockname()[1]}"


def test_a_run_succeeds_without_its_server_and_says_so(project, absent):
    said = project.write(tracking={"mlflow": {"uri": absent}}).run(0, "--workers=1")
    assert f"MLflow at {absent} does not have the whole run: it cannot be reached" in said
    assert "restarting" not in said
    assert len(project.history()) == 3


@pytest.mark.parametrize("uri", ["http://me:sesame@mlflow", "http://mlflow/?token=sesame", "sesame"])
def test_an_address_that_is_refused_is_not_repeated(uri):
    with pytest.raises(ManifestError, match="MLFLOW_TRACKING_TOKEN") as caught:
        parse_federation(manifest(tracking={"mlflow": {"uri": uri}}))
    assert "sesame" not in str(caught.value)


def test_sites_are_told_nothing_of_tracking():
    assert SiteSettings.of(federation(tracking=TRACKING).spec) == SiteSettings.of(federation().spec)


def test_a_run_is_named_after_its_folder_or_its_run_id():
    given = federation(name="heart", runId="second", tracking=TRACKING)
    received = type(given).model_validate_json(given.to_json())
    assert run_name(received, None) == "heart/second"
    assert run_name(received, Path("runs/heart")) == "heart"
    assert run_name(received, Path("runs/heart/seed-1")) == "heart/seed-1"


def test_a_secret_that_was_given_with_set_is_not_in_the_name():
    def name(setting, value):
        given = federation(name="heart", learner={"entrypoint": "a:b", "config": {setting: value}})
        folder = folder_name("heart", [Override.parse(f"learner.config.{setting}={value}")])
        return run_name(given, Path("runs", folder))

    assert name("data", "postgres://me:sesame@db") == "heart"
    assert name("token", "sesame") == "heart"
    assert name("tokenizer", "bert") == "heart,config.tokenizer=bert"


def sent_for(name, value):
    spec = manifest(learner={"entrypoint": "a:b", "config": {name: value}})["spec"]
    return {key: text for key, text in parameters_of(spec).items() if key.startswith("learner.config.")}


@pytest.mark.parametrize(
    ("name", "value", "sent"),
    [
        ("hf_token", "sesame", "***"),
        ("apiKey", "sesame", "***"),
        ("DB_PASSWORD", 1234, "***"),
        ("credentials", {"me": "sesame"}, "***"),
        ("sources", [{"host": "db", "password": "sesame"}], '[{"host": "db", "password": "***"}]'),
        ("data", "s3://me:ses/ame@bucket/x", "s3://bucket/x"),
        ("data", "postgres://me:s@e#s?ame@db/x", "postgres://db/x"),
        ("data", "postgres://me:sesame@db/x?mail=a@b&key=sesame", "postgres://db/x"),
        ("data", "jdbc:sqlserver://db;password=sesame", "jdbc:sqlserver://db;password=***"),
        ("data", "password='open sesame' host=db", "password=*** host=db"),
        ("mirrors", [{"https://me:sesame@host/x": 1}], '[{"https://host/x": 1}]'),
        ("run", ["x.py", "--hf-token", "sesame", "-v"], '["x.py", "--hf-token", "***", "-v"]'),
        ("run", "x.py --api-key sesame --token=sesame -v", "x.py --api-key *** --token=*** -v"),
    ],
)
def test_secrets_are_not_sent(name, value, sent):
    assert sent_for(name, value) == {f"learner.config.{name}": sent}


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("tokenizer", "bert"),
        ("max_tokens", "512"),
        ("key", "patient"),
        ("data", "hf://datasets/heart@v2"),
        ("data", "http://host:8080/heart@v2"),
        ("run", "x.py --tokenizer bert --max-tokens=5"),
        ("prompt", "the next-token loss"),
    ],
)
def test_what_only_resembles_a_secret_is_sent(name, value):
    assert sent_for(name, value) == {f"learner.config.{name}": value}


@pytest.mark.parametrize(("sites", "shown"), [(MAX_SITES, MAX_SITES), (MAX_SITES + 1, 0)])
def test_many_sites_send_no_figures_of_their_own(sites, shown):
    results = {f"s{number}": SiteResult(outcome="OK", metrics={"loss": 1}) for number in range(sites)}
    line = HistoryLine(round=1, train={"loss": 1}).with_results("train", results)
    keys = [metric["key"] for metric in metrics_of(DatedLine(line, 0, 0))]
    assert "train/loss" in keys
    assert sum(key.startswith("sites/") for key in keys) == shown


@pytest.mark.parametrize("scheme", ["http", "mlflow-artifacts"])
def test_files_go_to_no_other_host_than_the_manifest_names(absent, scheme):
    with pytest.raises(Trouble, match="takes no result files"):
        Client("http://127.0.0.1:9").upload(absent.replace("http", scheme) + "/1", "model", 0, [])
