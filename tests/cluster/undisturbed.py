import json

import safetensors

from tests.simulation.schedules import undisturbed


def tensors_in(content):
    return dict(safetensors.deserialize(content))


def assert_as_if_undisturbed(folder, compared=bytes, **options):
    """The results in the folder are those of a simulated run that met no fault.

    `compared` takes a model file's bytes, and returns the part of them that has to be equal.
    """
    expected = undisturbed(json.dumps(options))
    for name in ("last.safetensors", "best.safetensors"):
        assert compared((folder / name).read_bytes()) == compared(expected.files[name])
    history = map(json.loads, (folder / "history.jsonl").read_text().splitlines())
    assert [(line["round"], line["sites"]) for line in history] == [
        (line["round"], line["sites"]) for line in expected.history
    ]
