import io
import json
import subprocess
import sys
import tarfile
import tracemalloc

import numpy as np
import pytest
from click.testing import CliRunner

from fedkeel.cli import main
from fedkeel.rounds.artefacts import Tree
from fedkeel.rounds.progress import Progress
from fedkeel.rounds.workflow import Commit
from fedkeel.status.history import HistoryLine, SiteResult
from fedkeel.storage.artefacts import NewModel
from fedkeel.storage.commits import CommitLog, Superseded
from fedkeel.storage.folder import Folder
from fedkeel.storage.history import record_name
from fedkeel.storage.records import StorageError, read_setup, seal
from fedkeel.storage.results import write_archive
from fedkeel.tensors.layout import Layout
from fedkeel.tensors.trees import in_memory
from fedkeel.workflows.train.state import RESULT_FILES
from tests.builders import assert_identical, awkward_model, federation

SPEC = federation().spec


def commit(log, round, model=None, best=None, state=None, note=None):
    """Commit as training does. `best` is the round of a model that the last commit holds."""
    model = model or {"w": np.full(100, round, np.float32)}
    progress = Progress(
        line=HistoryLine(round=round), previous=HistoryLine(round=round - 1, note=note) if round else None
    )
    contents = {"model": NewModel(Layout.of(model), model)}
    if best is not None:
        contents["best model"] = log.head.models()[best]
    if state:
        contents["server state"] = Tree(state)
    proposal = Commit(progress, optional={"best model"}, download="model", result_files=RESULT_FILES)
    record = log.append(proposal, contents, SPEC, Layout.of(model), 0)
    log.prune()
    return record


def reopen(path):
    return CommitLog(Folder(path)).open()


def rounds_in(path):
    return [line.round for line in reopen(path).history.lines()]


def test_a_commit_reads_back_whole_and_in_order(tmp_path):
    commit(CommitLog(Folder(tmp_path)), 0, awkward_model())
    run = reopen(tmp_path)
    assert_identical(in_memory(run.contents["model"]), awkward_model())
    assert list(in_memory(run.contents["model"])) == list(awkward_model())
    assert run.spec == SPEC


def test_a_new_process_exports_a_store_of_every_dtype(tmp_path):
    record = commit(CommitLog(Folder(tmp_path)), 0, awkward_model())
    archive = subprocess.check_output([sys.executable, "-m", "fedkeel", "export", tmp_path])
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        assert tar.getnames() == ["last.safetensors", "best.safetensors", "history.jsonl", "run-spec.json"]
        assert (
            tar.extractfile("last.safetensors").read()
            == (tmp_path / record.artefacts["model"].file).read_bytes()
        )


def test_only_the_last_two_models_and_the_best_are_kept(tmp_path):
    log = CommitLog(Folder(tmp_path))
    for round in range(8):
        commit(log, round, best=min(round - 1, 2) if round else None)
    assert sorted(int(path.name[:8]) for path in (tmp_path / "models").iterdir()) == [2, 6, 7]
    assert rounds_in(tmp_path) == list(range(7))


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
    assert in_memory(run.contents["model"])["w"][0] == 1
    assert "fell back to round 1" in run.warnings[0]
    commit(log, 2)
    assert rounds_in(tmp_path) == [0, 1]


def test_server_state_is_committed_pruned_and_checked_with_its_model(tmp_path):
    log = CommitLog(Folder(tmp_path))
    for round in range(4):
        record = commit(log, round, state={"m": np.full(9, round)})
    assert in_memory(reopen(tmp_path).contents["server state"])["m"][0] == 3
    assert len(list((tmp_path / "models").iterdir())) == 4
    file = tmp_path / record.artefacts["server state"].file
    file.write_bytes(file.read_bytes()[:-1] + b"1")
    assert reopen(tmp_path).record.progress.round == 2
    assert in_memory(reopen(tmp_path).contents["server state"])["m"][0] == 2


def test_no_altered_byte_of_the_newest_commit_goes_unnoticed(tmp_path):
    log, model = CommitLog(Folder(tmp_path)), {"w": np.zeros((1, 2), np.float32)}
    for round in range(2):
        record = commit(log, round, model, state={"m": np.full((1, 2), round, np.float32)})
    for path in (tmp_path / name for name in ("commits/00000001.json", *record.file_names())):
        whole = path.read_bytes()
        altered = [whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in range(len(whole))]
        swaps = {b"F32": b"I32", b"[1,2]": b"[2,1]", b'"format": 2': b'"format": 1'}
        for content in (*altered, *(whole.replace(*swap) for swap in swaps.items())):
            path.write_bytes(content)
            run = reopen(tmp_path)
            # Some bytes, such as those of a label, carry nothing that is read.
            assert run.record == record or "fell back to round 0" in run.warnings[0]
            assert_identical(in_memory(run.contents["model"]), model)
            expected = {"m": np.full((1, 2), run.record.progress.round, np.float32)}
            assert_identical(in_memory(run.contents["server state"]), expected)
        path.write_bytes(whole)


def test_a_round_that_is_done_again_replaces_the_abandoned_one_in_the_history(tmp_path):
    log = CommitLog(Folder(tmp_path))
    records = [commit(log, round, note="first") for round in range(3)]
    (tmp_path / records[2].artefacts["model"].file).write_bytes(b"overwritten")
    log = CommitLog(Folder(tmp_path))
    assert log.open().damage.later_rounds == 1
    for round in (2, 3):
        commit(log, round, note="again")
    assert [line.note for line in reopen(tmp_path).history.lines()] == ["first", "again", "again"]


def test_a_lost_record_costs_its_history_line_with_a_warning(tmp_path):
    log = CommitLog(Folder(tmp_path))
    for round in range(5):
        commit(log, round)
    (tmp_path / "commits/00000002.json").unlink()
    warnings = []
    assert [line.round for line in reopen(tmp_path).history.lines(warnings.append)] == [0, 2, 3]
    assert warnings == ["damaged or missing commits have cost the history of 1 rounds"]


def test_opening_a_long_run_and_streaming_its_history_takes_no_more_memory_than_a_short_one(tmp_path):
    sites = {f"site-{n}": {"train": SiteResult(outcome="ok", metrics={"loss": n})} for n in range(20)}
    record = commit(CommitLog(Folder(tmp_path)), 0)
    peaks = []
    for rounds in (range(1, 100), range(100, 1000)):
        for round in rounds:
            progress = Progress(line=HistoryLine(round=round, sites=sites), is_line_finished=True)
            (tmp_path / record_name(round)).write_bytes(
                seal(record.model_copy(update={"progress": progress}))
            )
        tracemalloc.start()
        assert sum(1 for _ in reopen(tmp_path).history.lines()) == rounds[-1]
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 1.5 * peaks[0]


def test_opening_and_exporting_a_commit_reads_no_tensor_whole(tmp_path):
    large = np.zeros(2**24, np.uint8)
    commit(CommitLog(Folder(tmp_path)), 0, {"w": large}, state={"m": large})
    tracemalloc.start()
    run = reopen(tmp_path)
    with (tmp_path / "results.tar").open("wb") as archive:
        write_archive(Folder(tmp_path), run, archive, print)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < large.nbytes / 4


def test_a_newer_format_is_refused_rather_than_taken_for_damage(tmp_path):
    commit(CommitLog(Folder(tmp_path)), 0)
    (tmp_path / "commits/00000001.json").write_text(json.dumps({"format": 3}))
    with pytest.raises(StorageError, match="use a newer fedkeel"):
        reopen(tmp_path)


def test_a_setting_from_a_newer_release_is_not_taken_for_damage(tmp_path):
    setup = tmp_path / commit(CommitLog(Folder(tmp_path)), 0).setup
    stored = read_setup(setup.read_bytes())
    stored.spec["fromTheFuture"] = 1
    setup.write_bytes(seal(stored))
    with pytest.raises(StorageError, match="use a newer fedkeel"):
        reopen(tmp_path)


def test_a_damaged_best_model_does_not_cost_the_run(tmp_path):
    log = CommitLog(Folder(tmp_path))
    records = [commit(log, round, best=0 if round else None) for round in range(4)]
    (tmp_path / records[0].artefacts["model"].file).write_bytes(b"overwritten")
    run = reopen(tmp_path)
    assert run.record.progress.round == 3
    assert set(run.damage.artefacts) == {"best model"}
    assert "the best model is damaged" in run.warnings[0]
    assert run.record.source_of("best.safetensors") == run.record.artefacts["model"]


def test_a_folder_that_cannot_be_read_is_not_taken_for_a_new_store(tmp_path):
    (tmp_path / "commits").symlink_to("commits")
    with pytest.raises(OSError, match="symbolic links"):
        Folder(tmp_path).names("commits")


def test_erasing_a_store_spares_what_is_not_of_the_run(tmp_path):
    commit(CommitLog(Folder(tmp_path)), 0)
    (own := tmp_path / "models/notes.txt").touch()
    assert CliRunner().invoke(main, ["erase", str(tmp_path)]).exit_code == 0
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [own]
