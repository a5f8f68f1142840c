import os
import pty
import urllib.request
from contextlib import suppress

import pytest
from click.testing import CliRunner

from fedkeel.cli import main
from fedkeel.transport.addresses import _is_own
from tests.builders import ROOT
from tests.faults.rig import free_port


def test_a_run_leaves_the_weighted_mean_the_best_model_and_the_history(project):
    sites = [{"name": "a", "config": {"step": 4}}, {"name": "b", "config": {"step": 0, "weight": 3}}]
    output = project.write(config={"peak": 2}, sites=sites, rounds=3).run()
    assert (project.model()["w"].tolist(), project.model()["steps"]) == ([3, 3, 3], 3)
    assert project.model("best")["w"].tolist() == [2, 2, 2]
    history = project.history()
    assert [(line["round"], line["evaluate"]["loss"]) for line in history] == [(0, 2), (1, 1), (2, 0), (3, 1)]
    assert history[1]["sites"]["b"]["train"] == {
        "outcome": "ok",
        "weight": 3,
        "metrics": {"round": 1},
        "attempts": 1,
    }
    assert all(line[field] > 0 for line in history for field in ("bytesUp", "bytesDown", "seconds"))
    assert [line.split()[1] for line in output.splitlines() if line.startswith("round")] == [
        "0/3",
        "1/3",
        "2/3",
        "3/3",
    ]
    assert "lowest loss, 0, from round 2" in output
    assert "\x1b" not in output
    assert "the learner was closed" in (project.output / "logs/site-a.log").read_text()


def test_a_site_is_told_its_place_its_config_and_the_rate(project):
    sites = [{"name": "s", "replicas": 2, "config": {"own": 2}}]
    project.write(
        "learners:Echo", {"shared": 1, "own": 1}, {"learningRate": 0.5}, sites=sites, seed=7, rounds=1
    ).play()
    results = project.history()[1]["sites"]["s-1"]
    assert results["train"]["metrics"] == {
        "index": 1,
        "count": 2,
        "seed": 7,
        "shared": 1,
        "own": 2,
        "rate": 0.5,
    }
    assert results["evaluate"]["outcome"] == "unsupported"


def test_raising_rounds_continues_and_a_frozen_change_is_refused(project):
    project.write(rounds=1).play()
    assert "spec.seed was 0 and is now 5" in project.write(rounds=2, seed=5).run(2)
    assert "Resuming from model 1 in out" in project.write(rounds=3, sites="abc").run(0, "--workers=1")
    assert [line["round"] for line in project.history()] == [0, 1, 2, 3]
    assert list(project.history()[3]["sites"]) == ["a", "b", "c"]
    (project.output / "last.safetensors").write_bytes(b"overwritten")
    assert "Completed 3 rounds" in project.run(0, "--workers=1")
    assert project.model()["steps"] == 3


def test_a_failure_is_noted_until_the_run_is_tried_again(project):
    note, code = project.output / "run-failure.txt", project.folder / "mine.py"
    code.write_text("from learners import Counter\nclass Mine(Counter):\n    train = None\n")
    output = project.write("mine:Mine", sites="a").run(1)
    assert f"Failed: {note.read_text()}" in output
    project.run(2, "--set=seed=5")
    assert "not callable" in note.read_text()
    code.write_text("from learners import Counter as Mine\n")
    project.run()
    assert not note.exists()


def test_a_terminal_gets_a_live_line_and_its_cursor_back(project):
    controller, terminal = pty.openpty()
    process = project.write(config={"holdAt": 2}).start(stdout=terminal, stderr=terminal)
    os.close(terminal)
    shown = b""
    with suppress(OSError):
        while piece := os.read(controller, 4096):
            shown += piece
            if b"Round 2 of 2: waiting for results" in shown:
                project.let_go()
    os.close(controller)
    project.finish(process)
    assert shown.rindex(b"\x1b[?25l") < shown.rindex(b"\x1b[?25h") < shown.index(b"Completed 2 rounds in")


def test_metrics_are_served_and_the_folder_and_port_are_held_during_a_run(project, new_project):
    port = str(free_port())
    process = project.write(config={"holdAt": 2}).start("--metrics-port", port)
    project.wait_until_held("a")
    page = (
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://127.0.0.1:{port}").read()
    )
    other = new_project().write()
    assert f"cannot listen on port {port}" in other.run(1, "--metrics-port", port)
    assert "another fedkeel run is using" in other.run(1, "--output", project.output)
    project.let_go()
    project.finish(process)
    assert b'fedkeel_rounds_completed{federation="test"} 1.0' in page


def test_a_bad_manifest_exits_2_and_starts_nothing(project):
    assert "federation.yaml: spec.rounds: expected greater than or equal to 1" in project.write(rounds=0).run(
        2
    )
    assert not project.output.exists()


def test_results_that_belong_to_no_run_are_not_overwritten(project):
    project.output.mkdir()
    (project.output / "best.safetensors").write_text("fetched")
    assert "its best.safetensors would be overwritten" in project.write().run(1)
    assert (project.output / "best.safetensors").read_text() == "fetched"


def test_validate_exits_0_or_2(tmp_path):
    good = CliRunner().invoke(main, ["validate", str(ROOT / "examples/digits/federation.yaml")])
    bad = CliRunner().invoke(main, ["validate", str(tmp_path / "absent.yaml")])
    assert (good.exit_code, bad.exit_code) == (0, 2)
    assert "absent.yaml: cannot be read" in bad.output


@pytest.mark.skipif(not _is_own("::1"), reason="needs IPv6 on loopback")
def test_a_run_listens_on_an_ipv6_address(project):
    project.write(rounds=1).run(0, "--listen", "[::1]:0")
    assert project.model()["steps"] == 1


@pytest.mark.parametrize("address", ["::1:7443", "[localhost]:7443", "[::1]"])
def test_a_bad_address_to_listen_on_is_refused(project, address):
    assert "such as 0.0.0.0:7443 or [::]:7443" in project.write().run(2, "--listen", address)
