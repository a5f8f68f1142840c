import pytest
import yaml

from fedkeel.spec.loader import ManifestError, load_federation
from fedkeel.spec.overrides import BadOverride, Override, folder_name
from tests.builders import federation, manifest
from tests.spec.cases import YAML_SCALARS

LEARNER = {"learningRate": 1, "config": {"size": 1, "layers": [8, 4]}}


@pytest.fixture
def load(tmp_path):
    (path := tmp_path / "f.yaml").write_text(yaml.safe_dump(manifest(learner=LEARNER)))
    return lambda *texts, **options: load_federation(path, list(map(Override.parse, texts)), **options)


@pytest.mark.parametrize(
    ("texts", "same"),
    [
        (["rounds=5", "spec.seed=1", "rounds=7"], {"rounds": 7, "seed": 1}),
        (["metadata.name=other"], {"name": "other"}),
        (["aggregation.optimizer.name=Adam"], {"aggregation": {"optimizer": {"name": "Adam"}}}),
        (["privacy.mode=null", "learner.learningRate=null"], {"learner": LEARNER | {"learningRate": None}}),
        (
            ["learner.config={url: 'a=b'}", r"learner.config.x\.y=1"],
            {"learner": LEARNER | {"config": {"url": "a=b", "x.y": 1}}},
        ),
        (["learner.config.layers[1]=2"], {"learner": LEARNER | {"config": {"size": 1, "layers": [8, 2]}}}),
        (["collaborators.b.replicas=3", "collaborators[0]=null"], {"sites": [{"name": "b", "replicas": 3}]}),
    ],
    ids=str,
)
def test_an_override_equals_an_edit(load, texts, same):
    assert load(*texts) == federation(**{"learner": LEARNER} | same)


@pytest.mark.parametrize(("text", "value"), [pair for pair in YAML_SCALARS.items() if pair[1] is not None])
def test_a_value_is_read_as_in_the_file(load, text, value):
    found = load(f"learner.config.size={text}").spec.learner.config["size"]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("rounds", "is not PATH=VALUE"),
        ("seed=", "is not PATH=VALUE"),
        ("a..b=1", "is not PATH=VALUE"),
        ("learner.config.size=[1", "not valid YAML"),
        ("learner.config.size=#f00", "drops what follows a #"),
        ("learner.config.size=run #3", "drops what follows a #"),
        ("learner.config.size=1\nother: 2", "has not one value"),
        ("rounds.x=1", "spec.rounds is 2, which has no fields"),
        ("collaborators.c.replicas=1", "has no entry 'c'; give a, b, or a number below 2"),
        ("learner.learningrate=1", "did you mean learningRate"),
        ("rounds=0", "spec.rounds: expected greater"),
    ],
)
def test_a_bad_override_is_refused_with_the_cause(load, text, message):
    with pytest.raises((BadOverride, ManifestError), match=message):
        load(text)


@pytest.mark.parametrize(
    ("text", "lacking"),
    [
        ("learner.config.szie=2", "learner.config.szie"),
        ("learner.config={size: 1, size:2}", "learner.config.size:2"),
        ("learner.learningrate=null", "learner.learningrate"),
        ("privacy.mode=null", "privacy.mode"),
        ("collaborators.a.config={size: 1, szie: 2}", "collaborators.a.config.szie"),
        ("collaborators.a.config.szie=2", "collaborators.a.config.szie"),
    ],
)
def test_a_slip_that_no_schema_would_catch_gives_a_warning(load, text, lacking):
    sound = ("learner.config.size='#2'", "seed=1", "seed=null", "collaborators.b.config.size=3")
    load(*sound, "learner.config={size: null}", "learner.config.size=1", text, warn=(warnings := []).append)
    assert [f"has no {lacking}," in warning for warning in warnings] == [True]


def test_each_experiment_has_one_folder_of_its_own():
    def name(*texts):
        return folder_name("f", list(map(Override.parse, texts)))

    assert name("rounds=9") == "f"
    assert name("tracking.mlflow.experiment=heart") == "f"
    assert name("tracking=null") == "f"
    assert name("seed=1", "learner.learningRate=1e-1") == name("spec.learner.learningRate=0.10", "seed=1")
    for pair in (("privacy=null", "privacy.mode=Local"), ("collaborators[0]=null", "collaborators[1]=null")):
        assert name(*pair) != name(*reversed(pair))
    values = [
        "1",
        '"1"',
        "true",
        '"true"',
        "../a",
        ".._a",
        "é",
        "è",
        "[1, 2]",
        "x" * 300,
        "x" * 301,
        "'a,b=1'",
    ]
    names = {name(f"learner.config.a={value}") for value in values} | {name("learner.config.a=a", "b=1")}
    assert len(names) == len(values) + 1
    assert all("/" not in found and len(found) < 200 for found in names)
