import io
import json
import subprocess
import sys
import tarfile
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner

from fedkeel.cli import main
from fedkeel.rounds.progress import Candidate, Progress
from fedkeel.status.history import Best, HistoryLine
from fedkeel.storage.commits import CommitLog, Superseded
from fedkeel.storage.folder import Folder
from fedkeel.storage.records import Setup, StorageError, seal, unseal
from fedkeel.tensors.layout import Layout
from tests.builders import assert_identical, awkward_model, federation

SPEC = federation().spec


def commit(log, round, model=None, best=None):
    model = model or {"w": np.full(100, round, np.float32)}
    progress = Progress(
        line=HistoryLine(round=round),
        previous=HistoryLine(round=round - 1) if round else None,
        best=None if best is None else Best(round=best, metric="loss", goal="Minimize", value=0),
    )
    record = log.append(progress, SPEC, Layout.of(model), model, 0)
    log.prune()
    return record


def reopen(path):
    return CommitLog(Folder(path)).open()


def test_a_commit_reads_back_whole_and_in_order(tmp_path):
    commit(CommitLog(Folder(tmp_path)), 0, awkward_model())
    run = reopen(tmp_path)
    assert_identical(run.model, awkward_model())
    assert list(run.model) == list(awkward_model())
    assert run.spec == SPEC


def test_a_new_process_exports_a_store_of_every_dtype(tmp_path):
    record = commit(CommitLog(Folder(tmp_path)), 0, awkward_model())
    archive = subprocess.check_output([sys.executable, "-m", "fedkeel", "export", tmp_path])
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        assert tar.getnames() == ["last.safetensors", "best.safetensors", "history.jsonl", "run-spec.json"]
        assert tar.extractfile("last.safetensors").read() == (tmp_path / record.model.name).read_bytes()


def test_only_the_last_two_models_and_the_best_are_kept(tmp_path):
    log = CommitLog(Folder(tmp_path))
    for round in range(8):
        commit(log, round, best=min(round - 1, 2) if round else None)
    assert sorted(int(path.name[:8]) for path in (tmp_path / "models").iterdir()) == [2, 6, 7]
    assert [line.round for line in reopen(tmp_path).history] == list(range(7))


def test_of_two_writers_the_second_loses_and_harms_nothing(tmp_path):
    first, second = CommitLog(Folder(tmp_path)), CommitLog(Folder(tmp_path))
    commit(first, 0)
    second.open()
    winner = commit(first, 1)
    with pytest.raises(Superseded):
        commit(second, 1)
    assert reopen(tmp_path).record == winner


@pytest.mark.parametrize("kind", ["commits", "models"])
@pytest.mark.parametrize(
    "damage", [lambda b: b[: len(b) // 2], lambda b: b[:-9] + b"1" + b[-8:]], ids=["cut", "altered"]
)
def test_a_damaged_newest_commit_falls_back_and_says_so(tmp_path, kind, damage):
    log = CommitLog(Folder(tmp_path))
    for round in range(3):
        commit(log, round)
    newest = max((tmp_path / kind).iterdir())
    newest.write_bytes(damage(newest.read_bytes()))
    log = CommitLog(Folder(tmp_path))
    run = log.open()
    assert run.model["w"][0] == 1
    assert "fell back to round 1" in run.warnings[0]
    commit(log, 2)
    assert [line.round for line in reopen(tmp_path).history] == [0, 1]


def test_server_state_is_committed_pruned_and_checked_with_its_model(tmp_path):
    log, model = CommitLog(Folder(tmp_path)), {"w": np.zeros(1)}
    for round in range(4):
        record = log.append(
            Progress(line=HistoryLine(round=round)),
            SPEC,
            Layout.of(model),
            model,
            0,
            {"m": np.full(9, round)},
        )
        log.prune()
    assert (reopen(tmp_path).state["m"][0], len(list((tmp_path / "models").iterdir()))) == (3, 4)
    (tmp_path / record.state).write_bytes((tmp_path / record.state).read_bytes()[:-1] + b"1")
    assert (reopen(tmp_path).record.progress.round, reopen(tmp_path).state["m"][0]) == (2, 2)


def test_no_altered_byte_of_the_newest_commit_goes_unnoticed(tmp_path):
    log, model = CommitLog(Folder(tmp_path)), {"w": np.zeros((1, 2), np.float32)}
    for round in range(2):
        progress, state = Progress(line=HistoryLine(round=round)), {"m": np.full((1, 2), round, np.float32)}
        record = log.append(progress, SPEC, Layout.of(model), model, 0, state)
    for path in (tmp_path / name for name in ("commits/00000001.json", *record.file_names())):
        whole = path.read_bytes()
        altered = [whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in range(len(whole))]
        swaps = {b"F32": b"I32", b"[1,2]": b"[2,1]", b'"format": 1': b'"format": 3'}
        for content in (*altered, *(whole.replace(*swap) for swap in swaps.items())):
            path.write_bytes(content)
            run = reopen(tmp_path)
            # Some bytes, such as those of a label, carry nothing that is read.
            assert run.record == record or "fell back to round 0" in run.warnings[0]
            assert_identical(run.model, model)
            assert_identical(run.state, {"m": np.full((1, 2), run.record.progress.round, np.float32)})
        path.write_bytes(whole)


def test_a_newer_format_is_refused_rather_than_taken_for_damage(tmp_path):
    commit(CommitLog(Folder(tmp_path)), 0)
    (tmp_path / "commits/00000001.json").write_text(json.dumps({"format": 2}))
    with pytest.raises(StorageError, match="use a newer fedkeel"):
        reopen(tmp_path)


def test_a_setting_from_a_newer_release_is_not_taken_for_damage(tmp_path):
    setup = tmp_path / commit(CommitLog(Folder(tmp_path)), 0).setup
    body = unseal(setup.read_bytes())
    body["spec"]["fromTheFuture"] = 1
    setup.write_bytes(seal(Setup(**body)))
    with pytest.raises(StorageError, match="use a newer fedkeel"):
        reopen(tmp_path)


def test_a_damaged_best_model_does_not_cost_the_run(tmp_path):
    log = CommitLog(Folder(tmp_path))
    records = [commit(log, round, best=0 if round else None) for round in range(4)]
    (tmp_path / records[0].model.name).write_bytes(b"overwritten")
    run = reopen(tmp_path)
    assert (run.record.progress.round, run.record.progress.best) == (3, None)
    assert "the best model is damaged" in run.warnings[0]


def test_a_store_of_format_1_opens():
    run = reopen(Path(__file__).with_name("format-1"))
    assert_identical(run.model, {"w": np.full(3, 2, np.float32), "steps": np.array(2)})
    assert [(line.round, line.evaluate) for line in run.history] == [
        (0, {"loss": 1}),
        (1, {"loss": 0}),
        (2, {"loss": 1}),
    ]
    assert (run.record.best_model.round, run.spec.learner.config, run.warnings) == (1, {"peak": 1}, [])


@pytest.mark.parametrize("is_damaged", [False, True])
def test_a_model_that_may_yet_become_the_best_is_kept(tmp_path, is_damaged):
    log = CommitLog(Folder(tmp_path))
    records = [commit(log, round, best=0 if round else None) for round in range(2)]
    held = Candidate(round=1, value=0, sites={}, gaps=["b"])
    for round in range(2, 5):
        model = {"w": np.full(100, round, np.float32)}
        log.append(Progress(line=HistoryLine(round=round), held=held), SPEC, Layout.of(model), model, 0)
        log.prune()
    if is_damaged:
        (tmp_path / records[1].model.name).write_bytes(b"overwritten")
    log = CommitLog(Folder(tmp_path))
    assert log.open().record.progress.held == (None if is_damaged else held)
    if not is_damaged:
        assert commit(log, 5, best=1).best_model == records[1].model


def test_a_folder_that_cannot_be_read_is_not_taken_for_a_new_store(tmp_path):
    (tmp_path / "commits").symlink_to("commits")
    with pytest.raises(OSError, match="symbolic links"):
        Folder(tmp_path).names("commits")


def test_erasing_a_store_spares_what_is_not_of_the_run(tmp_path):
    commit(CommitLog(Folder(tmp_path)), 0)
    (own := tmp_path / "models/notes.txt").touch()
    assert CliRunner().invoke(main, ["erase", str(tmp_path)]).exit_code == 0
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [own]
