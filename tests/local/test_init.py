import json
import subprocess
import sys

import jsonschema
import pytest
import yaml
from click.testing import CliRunner

from fedkeel.cli import main
from fedkeel.cli.starter import PACKAGES
from fedkeel.spec.loader import load_federation
from tests.builders import ROOT, STATEFUL, manifest


def fedkeel(*words, expect=0):
    done = CliRunner().invoke(main, list(map(str, words)), catch_exceptions=False)
    assert done.exit_code == expect, done.output
    return done.output


@pytest.fixture(scope="module")
def editor():
    schema = json.loads(fedkeel("schema"))
    jsonschema.Draft202012Validator.check_schema(schema)
    return jsonschema.Draft202012Validator(schema)


def test_a_flower_project_learns(project):
    """tests/manual runs the other two."""
    fedkeel("init", project.folder, "--learner=flower")
    project.run(0, "--workers=1")
    assert project.history()[-1]["evaluate"]["accuracy"] > 0.9


@pytest.mark.parametrize("learner", PACKAGES)
def test_a_project_is_clean_and_names_its_schema(tmp_path, editor, learner):
    fedkeel("init", tmp_path, "--learner", learner)
    content = (tmp_path / "federation.yaml").read_text()
    editor.validate(yaml.safe_load(content))
    assert (
        json.loads((tmp_path / content.splitlines()[0].partition("$schema=")[2]).read_text()) == editor.schema
    )
    for verb in (["check"], ["format", "--check"]):
        command = [sys.executable, "-m", "ruff", *verb, "--config=pyproject.toml", tmp_path / "learner.py"]
        subprocess.run(command, cwd=ROOT, check=True)


@pytest.mark.parametrize(
    ("folder", "name"),
    [("My Model_2", "my-model-2"), ("007", "007"), ("no", "no"), ("模型", "project"), ("x" * 99, "x" * 40)],
)
def test_any_folder_gives_a_valid_name(tmp_path, folder, name):
    fedkeel("init", tmp_path / folder)
    assert load_federation(tmp_path / folder / "federation.yaml").metadata.name == name


def test_no_file_is_overwritten(tmp_path):
    for name in (".gitignore", "requirements.txt"):
        (tmp_path / name).write_text("mine")
    assert "has requirements.txt already" in fedkeel("init", tmp_path, expect=2)
    assert len(list(tmp_path.iterdir())) == 2
    (tmp_path / "requirements.txt").unlink()
    assert "was kept; check that it has" in fedkeel("init", tmp_path)
    assert (tmp_path / ".gitignore").read_text() == "mine"


def test_the_schema_takes_every_example(editor):
    for document in (
        manifest(**STATEFUL),
        *(yaml.safe_load(p.read_text()) for p in ROOT.glob("examples/*/federation.yaml")),
    ):
        editor.validate(document)


@pytest.mark.parametrize(
    ("spec", "path"),
    [
        ({"rounds": "ten"}, "$.spec.rounds"),
        ({"learner": {"learningrate": 1}}, "$.spec.learner"),
        ({"sites": ["Zurich"]}, "$.spec.collaborators[0].name"),
        ({"compression": {"upload": {"codec": "zip"}}}, "$.spec.compression.upload.codec"),
        ({"aggregator": {"certificateSeconds": 1}}, "$.spec.aggregator.certificateSeconds"),
    ],
)
def test_the_schema_points_at_a_mistake(editor, spec, path):
    assert [error.json_path for error in editor.iter_errors(manifest(**spec))] == [path]
