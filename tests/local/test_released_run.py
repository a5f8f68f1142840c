import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.builders import QUESTIONS, ROOT, STATEFUL
from tests.local import in_process


@pytest.mark.parametrize("stored", ["plain-headers", "checked-headers"])
def test_a_stored_run_of_format_1_goes_on_with_all_its_state(project, stored):
    shutil.copytree(ROOT / "tests/storage/format-1-run", project.folder, dirs_exist_ok=True)
    (project.folder / stored).rename(project.output)
    status = in_process.play(project.folder, project.output)
    assert status.resumed_round == 2
    assert "damaged" not in str(status.warnings)
    for name, expected in load_file(project.folder / "expected.safetensors").items():
        np.testing.assert_allclose(project.model()[name], expected, rtol=1e-6)
    history = project.history()
    assert [line["round"] for line in history] == [0, 1, 2, 3, 4]
    assert {
        result["outcome"] for line in history for site in line["sites"].values() for result in site.values()
    } == {"ok"}


@pytest.mark.parametrize(
    ("stored", "options", "result"),
    [
        (
            "train",
            STATEFUL
            | {
                "learner": {
                    "entrypoint": "learners:Stateful",
                    "optimizerState": "ContinueGlobal",
                    "config": {"size": 9},
                }
            },
            "last.safetensors",
        ),
        ("custom", QUESTIONS, "result.safetensors"),
    ],
    ids=["train", "custom"],
)
def test_a_stored_run_of_format_2_ends_like_a_new_one(new_project, stored, options, result):
    resumed, new = (new_project().write(**options | {"rounds": 3}) for _ in range(2))
    shutil.copytree(ROOT / "tests/storage/format-2" / stored, resumed.output)
    assert in_process.play(resumed.folder, resumed.output).resumed_round == 2
    new.play()
    for name, expected in load_file(new.output / result).items():
        np.testing.assert_allclose(load_file(resumed.output / result)[name], expected, rtol=1e-6)
    assert [line["round"] for line in resumed.history()] == [0, 1, 2, 3]


def test_a_secure_run_that_was_stored_between_a_seal_and_its_commit_ends_like_a_new_one(new_project):
    """In the stored run, a and b have pledged round 2, and c only holds its update."""
    options = {"sites": "abc", "rounds": 3, "secureAggregation": {}}
    resumed, new = (new_project().write("learners:Contracting", {"size": 9}, **options) for _ in range(2))
    shutil.copytree(ROOT / "tests/storage/format-2/secure", resumed.output)
    pledge = resumed.output / "sites/a/state/pledges/00000002-0001.json"
    before = pledge.read_bytes()
    assert in_process.play(resumed.folder, resumed.output).resumed_round == 1
    new.play()
    assert pledge.read_bytes() == before
    assert resumed.model()["w"].tolist() == new.model()["w"].tolist()
