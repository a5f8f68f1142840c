"""Runs in which a site hangs, is killed or loses its state, with real processes."""

import os
import shutil

import psutil
import pytest

from tests.builders import wait_until
from tests.reports.conftest import report

CODE = """
import os, pathlib, signal, subprocess, sys, time
from learners import Counter

class Hanging(Counter):
    def __init__(self, site):
        super().__init__(site)
        while site.name == "a" and not pathlib.Path("go").exists():
            time.sleep(0.02)

class Forking(Counter):
    def train(self, model, task):
        if self.site.name == "b" and not pathlib.Path("helper").exists():
            # A grandchild in a session of its own, which ignores SIGTERM.
            script = "trap '' TERM; sleep 600 & echo $! > helper.new; mv helper.new helper; wait"
            subprocess.Popen(["sh", "-c", script], start_new_session=True)
            time.sleep(600)
        return super().train(model, task)
"""


@pytest.fixture(autouse=True)
def code(project):
    (project.folder / "mine.py").write_text(CODE)


def test_a_learner_that_hangs_while_it_is_built_does_not_hold_up_its_neighbours(project):
    project.write(
        "mine:Hanging", sites="abc", rounds=1, participation={"deadlineSeconds": 1, "minResults": 2}
    )
    shown = project.run(0, "--workers=1")
    assert "a gave no update in 1 of 1 rounds" in shown
    assert "the site had not yet built its learner" in shown
    assert project.model()["steps"] == 1


@pytest.mark.parametrize("victim", ["fedkeel.collaborator.process.worker", "collaborator"])
def test_a_killed_learner_or_site_takes_its_descendants_along(project, victim):
    sites = [{"name": "a", "config": {"holdAt": 1, "gate": str(project.folder)}}, "b"]
    launcher = project.write("mine:Forking", sites=sites, rounds=1).start()
    wait_until((project.folder / "helper").exists)
    helper = psutil.Process(int((project.folder / "helper").read_text()))
    next(parent for parent in helper.parents() if victim in parent.cmdline()).kill()
    wait_until(lambda: helper not in project.processes())
    project.let_go()
    project.finish(launcher)


def test_a_site_that_has_lost_its_state_is_named_everywhere_and_can_come_back(project):
    def write(rounds, **of_b):
        return project.write("learners:Noisy", sites=["a", {"name": "b", **of_b}], rounds=rounds)

    write(1).play()
    shutil.rmtree(project.output / "sites/b/state")
    assert "raise the site's stateGeneration" in write(3).run(0, "--workers=1")
    shown = write(5, stateGeneration=2).run(0, "--workers=1")
    assert "The state of b was reset: stateGeneration was raised to 2" in shown
    history = project.history()
    assert [line["round"] for line in history if "stateReset" in line] == [4]
    assert [line["sites"]["b"]["train"]["outcome"] for line in history[3:]] == ["exception", "ok", "ok"]
    missed = "b gave no update in 2 of 5 rounds: StateLost"
    assert "(and no score for 2 of 6 models)" in shown
    assert missed in shown
    assert missed in report(project.output, "--output", project.folder / "page.html").output
    assert missed in (project.folder / "page.html").read_text()


def test_a_folder_whose_name_is_not_utf_8_works(project):
    project.write(sites="a", rounds=1)
    project.folder = project.folder.rename(project.folder.with_name(os.fsdecode(b"gen\xe8ve")))
    assert "gen?ve/out/best.safetensors" in project.run(0, f"--output={project.folder}/out")
