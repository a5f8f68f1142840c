"""Read back with TensorBoard's own reader."""

import shutil

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.builders import wait_until
from tests.reports.conftest import MARKUP, history, report


def scalars(folder):
    reader = EventAccumulator(str(folder / "tensorboard")).Reload()
    return {tag: [(e.step, e.value) for e in reader.Scalars(tag)] for tag in reader.Tags()["scalars"]}


def test_events_come_during_a_run_and_a_resumed_one_has_each_round_once(project):
    running = project.write(sites="a", config={"holdAt": 3}, rounds=3).start("--tensorboard")
    project.wait_until_held("a")
    wait_until(lambda: scalars(project.output).get("evaluate/loss") == [(0, 0), (1, 1)])
    report(project.output, "--tensorboard")
    project.let_go()
    project.finish(running)
    assert len(scalars(project.output)["evaluate/loss"]) == 4
    project.run(0, "--tensorboard", "--set=rounds=4")
    found = scalars(project.output)
    assert found["evaluate/loss"] == found["sites/a/evaluate/loss"] == [(n, n) for n in range(5)]
    assert found["round/bytesUp"] == [(line["round"], line["bytesUp"]) for line in project.history()]


def test_events_can_be_written_afterwards(runs, tmp_path):
    (blocker := (folder := shutil.copytree(runs / "=private", tmp_path / "run")) / "tensorboard").touch()
    assert "move that file away" in report(folder, "--tensorboard", expect=2).stderr
    blocker.unlink()
    report(folder, "--tensorboard")
    found = scalars(folder)
    assert [value for _, value in found["round/epsilon"]] == pytest.approx(
        [line["epsilon"] for line in history(folder)]
    )
    assert f"evaluate/{MARKUP}" in found
