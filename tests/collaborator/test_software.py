"""What the history says of the code, image and device that each site ran."""

import numpy as np
import pytest

from fedkeel.protocol.tasks import Kind, Outcome, Report, Software
from fedkeel.spec.pods import IMAGE_FILE_VARIABLE
from fedkeel.transport.chunks import Parcel
from fedkeel.transport.site_transfers import Outgoing

MODEL = {"w": np.zeros(2, np.float32)}
FILES = {
    "mine.py": "from learners import Counter\n",
    "helpers/__init__.py": "",
    "helpers/loss.py": "RATE = 1\n",
    "data/rows.csv": "1\n",
    "venv/library.py": "",
}


def software(project, files):
    for name, text in files.items():
        (project.folder / name).parent.mkdir(exist_ok=True)
        (project.folder / name).write_text(text)
    project.write("mine:Counter", rounds=1).play()
    (use,) = project.history()[1]["software"]
    assert use["sites"] == ["a", "b"]
    return use


@pytest.mark.parametrize(
    ("changes", "is_the_same"),
    [
        ({"data/rows.csv": "2\n", "venv/library.py": "NEW = 1\n"}, True),
        ({"helpers/loss.py": "RATE = 1\r\n"}, True),
        ({"helpers/loss.py": "RATE = 2\n"}, False),
        ({"other.py": ""}, False),
    ],
    ids=["data", "line ends", "package", "module"],
)
def test_the_hash_follows_the_code_and_nothing_else(new_project, changes, is_the_same):
    before, after = (software(new_project(), files)["code"] for files in (FILES, FILES | changes))
    assert before.startswith("sha256:")
    assert (before == after) is is_the_same


def test_the_images_digest_is_recorded(project, monkeypatch, tmp_path, caplog):
    (tmp_path / "image").write_text("sha256:abc")
    monkeypatch.setenv(IMAGE_FILE_VARIABLE, str(tmp_path / "image"))
    assert software(project, FILES)["image"] == "sha256:abc"
    assert "lacks this site's image" not in caplog.text


def test_each_site_says_once_that_the_images_digest_is_late(project, monkeypatch, tmp_path, caplog):
    (tmp_path / "image").touch()
    monkeypatch.setenv(IMAGE_FILE_VARIABLE, str(tmp_path / "image"))
    monkeypatch.setattr("fedkeel.collaborator.software._IMAGE_IS_DUE_AT", 0)
    assert "image" not in software(project, FILES)
    assert caplog.text.count("lacks this site's image") == 2


def test_a_site_that_the_operator_did_not_start_expects_no_digest(project, caplog):
    assert "image" not in software(project, FILES)
    assert "lacks this site's image" not in caplog.text


async def warnings_after_a_round(stage, **code):
    await stage.start(MODEL, sites="abc")
    for site in (stage.a, stage.site("b"), stage.site("c")):
        await site.evaluate(0)
        order = await site.order(Kind.TRAIN, 1)
        report = Report(order, Outcome.OK, 1, software=Software(code[site.name], device="cuda:0"))
        await site.client.submit(report, Outgoing(Parcel.of(site.encode(order, MODEL))))
    status = await stage.status_when(lambda status: status.round == 1)
    assert {site.device for site in status.collaborators.sites} == {"cuda:0"}
    return status.warnings


async def test_a_round_that_mixes_two_versions_of_the_code_is_named(stage):
    (warning,) = await warnings_after_a_round(stage, a="sha256:old", b="sha256:new", c="")
    assert "Round 1 was the first to mix" in warning
    assert "sha256:new at b" in warning
    assert "sha256:old at a" in warning


async def test_a_site_that_sends_no_hash_is_no_other_version(stage):
    assert await warnings_after_a_round(stage, a="sha256:old", b="sha256:old", c="") == []
