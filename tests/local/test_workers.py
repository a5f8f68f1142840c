from tests.builders import assert_identical, wait_until

SCRIPT = """
import random
import numpy as np
from fedkeel import Result
from learners import Counter
from helpers import tally

np.random.seed(1)
CALLS = []

class Careless(Counter):
    def train(self, model, task):
        CALLS.append(task.round)
        tally.ROUNDS += 1
        step = np.random.normal() * len(CALLS) * tally.ROUNDS + self.site.index
        return Result(model={**model, "w": model["w"] + step}, metrics={"unseeded": random.random()})
"""
FOUR = [{"name": "s", "replicas": 4}]


def test_sites_that_share_a_process_do_not_share_module_globals_or_generators(new_project):
    models = []
    for workers in (1, 3, 9):
        project = new_project().write("mine:Careless", sites=FOUR, rounds=3)
        (project.folder / "mine.py").write_text(SCRIPT)
        (project.folder / "helpers").mkdir()
        (project.folder / "helpers/tally.py").write_text("ROUNDS = 0")
        project.run(0, f"--workers={workers}")
        models.append(project.model())
        assert len(list(project.output.glob("logs/*"))) == 1 + min(workers, 4)
        assert (
            len({tasks["train"]["metrics"]["unseeded"] for tasks in project.history()[1]["sites"].values()})
            == 4
        )
    for model in models[1:]:
        assert_identical(model, models[0])


def test_a_site_that_crashes_the_process_costs_its_neighbours_no_attempt(project):
    sites = ["a", {"name": "b", "config": {"fault": "segfault"}}, "c"]
    project.write("learners:Faulty", sites=sites, rounds=1).run(0, "--workers=1")
    results = [tasks["train"] for tasks in project.history()[1]["sites"].values()]
    assert [(r["outcome"], r["attempts"]) for r in results] == [("ok", 1), ("exception", 3), ("ok", 1)]


def test_a_killed_worker_is_restarted(project):
    process = project.write(config={"holdAt": 2}, sites=FOUR).start("--workers=1")
    wait_until(lambda: list(project.folder.glob("held-*")))
    (worker,) = project.processes("collaborator")
    worker.kill()
    project.let_go()
    assert "worker 0 was killed by SIGKILL" in project.finish(process)
    assert project.model()["steps"] == 2


def test_every_learner_in_a_worker_is_closed(project):
    project.write(sites=FOUR, rounds=1).run(0, "--workers=1")
    assert (project.output / "logs/worker-0.log").read_text().count("the learner was closed") == 4


LATE_IMPORT = """
from fedkeel import Result
from learners import Counter

class Late(Counter):
    def train(self, model, task):
        if task.round == 1:
            return Result(model=model)
        import tally
        tally.CALLS += 1
        return Result(model=model, metrics={"calls": tally.CALLS})
"""


def test_a_module_that_a_later_task_imports_is_each_sites_own(project):
    project.write("mine:Late", sites=FOUR, rounds=3)
    (project.folder / "mine.py").write_text(LATE_IMPORT)
    (project.folder / "tally.py").write_text("CALLS = 0")
    project.run(0, "--workers=1")
    assert [line["train"] for line in project.history()[2:]] == [{"calls": 1}, {"calls": 2}]
