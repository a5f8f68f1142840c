import pytest

from fedkeel.spec.changes import frozen_changes
from fedkeel.spec.loader import ManifestError, load_federation, parse_federation
from fedkeel.spec.members import members
from tests.builders import federation
from tests.spec.cases import BAD_FILES, BAD_MANIFESTS, CLEAN, SAVED_FORMS, YAML_SCALARS


@pytest.fixture
def load(tmp_path):
    def load(content):
        path = tmp_path / "federation.yaml"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return load_federation(path)

    return load


@pytest.mark.parametrize("content", SAVED_FORMS.values(), ids=SAVED_FORMS)
def test_files_as_people_save_them_equal_the_clean_one(load, content):
    assert load(content) == load(CLEAN)


@pytest.mark.parametrize(("text", "value"), YAML_SCALARS.items())
def test_scalars_are_read_as_kubectl_reads_them(load, text, value):
    found = load(CLEAN.replace("Zürich", text)).spec.learner.config["city"]
    assert (found, type(found)) == (value, type(value))


@pytest.mark.parametrize(("document", "message"), BAD_MANIFESTS.values(), ids=BAD_MANIFESTS)
def test_a_bad_manifest_is_refused_with_the_field_and_the_cause(document, message):
    with pytest.raises(ManifestError) as refusal:
        parse_federation(document)
    assert message in str(refusal.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "holds no Federation"),
        ("kind: Kustomization", "only 'Kustomization'"),
        (f"{CLEAN}---\n{CLEAN}", "holds 2 Federations"),
        (CLEAN + "kind: Federation\n", "'kind' is given twice"),
        (CLEAN.encode("latin-1"), "save the file as UTF-8"),
        ("a: [" + "1," * 200_000 + "not read [", "over 200000 values"),
        ("".join(f"---\n- &a [{'1,' * 300}]\n- [{'*a,' * 300}]\n" for _ in range(3)), "over 200000 values"),
        (CLEAN + "".join(f"k{n}: 1\n" for n in range(60)), "and 10 more"),
        (CLEAN.replace("Zürich", r'"\UFFFFFFFF"'), "not valid YAML"),
        (CLEAN.replace("Zürich", "0x" + "f" * 5000), "the number is too long"),
        *BAD_FILES.values(),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "bytes",
)
def test_a_bad_file_is_refused_by_name(load, content, message):
    with pytest.raises(ManifestError, match=r"federation\.yaml: ") as refusal:
        load(content)
    assert message in str(refusal.value)


def test_the_manifest_given_to_an_aggregator_reads_back_the_same(load):
    original = federation(seed=3, learner={"learningRate": 1e-7, "stateStorage": {}, "config": {"a": [None]}})
    assert load(original.to_json()) == original


def test_replicas_are_spelled_out_with_their_config():
    sites = [{"name": "z", "config": {"b": 3}}, {"name": "shard", "replicas": 2}]
    found = members(federation(sites=sites, learner={"config": {"a": 1, "b": 2}}).spec)
    assert [(m.name, m.index, m.count, m.config) for m in found.values()] == [
        ("shard-0", 0, 2, {"a": 1, "b": 2}),
        ("shard-1", 1, 2, {"a": 1, "b": 2}),
        ("z", 0, 1, {"a": 1, "b": 3}),
    ]


def test_only_frozen_fields_count_as_changes():
    before = federation(learner={"config": {"steps": 1}})
    allowed = federation(rounds=9, sites=["a", "c"], learner={"config": {"steps": 1}, "image": "other"})
    frozen = federation(seed=1, sites=[{"name": "a", "config": {"x": 1}}], learner={"config": {"steps": 2}})
    assert list(frozen_changes(before.spec, allowed.spec)) == []
    assert list(frozen_changes(before.spec, frozen.spec)) == [
        "spec.seed was 0 and is now 1",
        "spec.learner.config.steps was 1 and is now 2",
        "spec.collaborators[a].config.x was unset and is now 1",
    ]
