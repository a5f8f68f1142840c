"""Stores that the first release wrote. tests/faults/test_earlier_release.py has that release write more."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from fedkeel.storage.format_1 import json_crc32
from fedkeel.storage.records import read_commit
from fedkeel.tensors.trees import in_memory
from fedkeel.workflows.train.state import Position
from tests.builders import assert_identical
from tests.storage.test_commits import reopen


@pytest.fixture
def store(tmp_path):
    return shutil.copytree(Path(__file__).with_name("format-1"), tmp_path / "store")


def body_of(store, number):
    return json.loads((store / f"commits/{number:08d}.json").read_text())["body"]


def sealed(body):
    return json.dumps({"format": 1, "crc32": json_crc32(body), "body": body}).encode() + b"\n"


def test_a_store_opens_whole(store):
    run = reopen(store)
    assert_identical(in_memory(run.contents["model"]), {"w": np.full(3, 2, np.float32), "steps": np.array(2)})
    assert [line.evaluate for line in run.history.lines()] == [{"loss": 1}, {"loss": 0}, {"loss": 1}]
    assert run.record.source_of("best.safetensors").round == 1
    assert Position.of(run.record.progress).training.ranking.best.round == 1
    assert run.spec.learner.config == {"peak": 1}
    assert run.warnings == []


def test_no_field_of_a_record_is_lost(store):
    body = body_of(store, 3)
    matrix = {"a": {"global:best": {"outcome": "ok", "weight": 1.0, "metrics": {}, "attempts": 1}}}
    body["state"] = "models/state"
    body["progress"] |= {
        "skipped": 1,
        "privacySpent": [[0.5, 2]],
        "scoresSinceBest": 7,
        "gappedValue": 0.25,
        "stateRounds": {"a": 2},
        "crossSite": matrix,
    }
    version, record = read_commit(sealed(body))
    training = Position.of(record.progress).training
    assert version == 1
    assert (training.skipped, training.privacy_spent) == (1, [(0.5, 2)])
    assert (training.ranking.scores_since_best, training.ranking.gapped_value) == (7, 0.25)
    assert record.progress.state_rounds == {"a": 2}
    assert record.progress.is_line_finished
    assert record.artefacts["server state"].file == "models/state"
    assert json.loads(record.source_of("cross-site.json").text) == matrix


def test_a_round_that_was_done_again_shows_as_it_was_done_last(store):
    again = body_of(store, 2)
    again["progress"]["previous"]["note"] = "again"
    (store / "commits/00000004.json").write_bytes(sealed(again))
    run = reopen(store)
    assert run.record.abandoned == [2, 3]
    assert [line.note for line in run.history.lines()] == [None, "again"]


def test_a_record_whose_number_of_format_was_altered_is_damaged(store):
    record = store / "commits/00000003.json"
    record.write_bytes(record.read_bytes().replace(b'"format": 1', b'"format": 3'))
    assert "fell back to round 2" in reopen(store).warnings[0]
