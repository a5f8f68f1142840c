import json

from tests.simulation.schedules import undisturbed


def assert_as_if_undisturbed(folder, **options):
    """The results in the folder are those of a simulated run that met no fault."""
    expected = undisturbed(json.dumps(options))
    for name in ("last.safetensors", "best.safetensors"):
        assert (folder / name).read_bytes() == expected.files[name]
    history = map(json.loads, (folder / "history.jsonl").read_text().splitlines())
    assert [(line["round"], line["sites"]) for line in history] == [
        (line["round"], line["sites"]) for line in expected.history
    ]
